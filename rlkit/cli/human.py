"""A person at the terminal, as a player in a game."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlkit.adapters.spaces import Space
from rlkit.buffers import Array
from rlkit.errors import UsageError
from rlkit.models.inputs import grid_layout


class Quit(BaseException):
    """The person has had enough. It is no `Exception`, which would be reported as the player's failure."""


class Human:
    """Shows the game and asks for each move, until the answer is a legal action."""

    def __init__(self, action_spaces: Mapping[str, Space]) -> None:
        """`action_spaces` are those of the seats that the person may get."""
        if others := [space for space in action_spaces.values() if not isinstance(space, Discrete)]:
            raise UsageError(
                f"A person types one number a move, so --human needs Discrete actions, not {others[0]}."
            )
        self._spaces: Mapping[str, Any] = action_spaces
        self._actions = range(1)

    def show_the_end(self, env: Any, step: Mapping[str, Any]) -> None:
        """An `on_step` for `evaluate`, which sees the game from the policy's seat."""
        if step["terminated"] or step["truncated"]:
            print(f"\n{picture(env.env, step['next_observation'], self._actions, 'OX')}")

    def __call__(self, observation: object, mask: Array | None, env: Any, seat: str) -> int:
        space = self._spaces[seat]
        actions = self._actions = range(space.start, space.start + space.n)
        legal = [str(action) for i, action in enumerate(actions) if mask is None or mask[i]]
        print(f"\n{picture(env, observation, actions, 'XO')}")
        while True:
            try:
                answer = input(f"Your move as {seat} ({' '.join(legal)}, or q to quit): ").strip().lower()
            except EOFError:
                raise Quit from None
            if answer in ("q", "quit"):
                raise Quit
            if answer in legal:
                return int(answer)
            print(f"{answer!r} is not a legal move.")


def picture(env: Any, observation: Any, actions: range, marks: str) -> str:
    """Returns the env's own text, or else a board with `marks` for its two planes, or else the numbers."""
    if getattr(env, "render_mode", None) == "ansi":
        text = env.render()
        return str(text[0] if isinstance(text, tuple) else text or "")  # None if it has printed
    seen = observation.get("observation", observation) if isinstance(observation, Mapping) else observation
    layout = grid_layout(seen.shape) if isinstance(seen, np.ndarray) else None
    if not (layout and layout[0] == 2):
        return str(seen)
    _, height, width, channels_last = layout
    own, other = np.moveaxis(seen, -1, 0) if channels_last else seen
    free = np.reshape(actions, own.shape).astype(str) if len(actions) == height * width else "."
    rows = np.where(own, marks[0], np.where(other, marks[1], free)).tolist()
    rows += [list(map(str, actions))] if len(actions) == width else []
    cell_width = len(str(actions[-1]))
    return "\n".join(["You are X.", *(" ".join(cell.rjust(cell_width) for cell in row) for row in rows)])
