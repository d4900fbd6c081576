"""Many games of Connect Four at once, in torch, against a scripted opponent or between two players."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit_envs.connect_four_rules import COLUMNS, Games, Rules, checked_blunder, spaces
from rlkit_envs.tensor_env import Info, TensorEnv, Transition

State = tuple[Tensor, ...]
_BLUNDER = 0.2


class TensorConnectFourEnv(TensorEnv):
    """The game of `ConnectFourVectorEnv`, with its mask in `info["action_mask"]`.

    With `players=2` there is no scripted opponent. A step is one move by the seat in `info["seat"]`, which
    sees its own discs first, and the reward [num_envs, 2] has an entry for each seat.

    An illegal move loses the game, since to raise an error would be to wait for the device at every step.
    """

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        blunder: float = _BLUNDER,
        players: int = 1,
        render_mode: str | None = None,
    ) -> None:
        if players not in (1, 2) or (players == 2 and blunder != _BLUNDER):
            raise ValueError(f"players must be 1, or 2 without blunder, not {players!r}")
        super().__init__(num_envs, device, *spaces(), noise_size=1 + COLUMNS if players == 1 else 1)
        self.blunder, self.players = checked_blunder(blunder), players
        self._rules = Rules(partial(torch.tensor, device=self.device))
        self.render_mode, self.metadata["render_modes"] = render_mode, ["ansi"]
        if render_mode not in (None, "ansi"):
            raise ValueError(f"render_mode must be ansi, not {render_mode!r}")
        if players == 2:
            self.metadata["seats"] = "first", "second"

    def start(self, noise: Tensor) -> tuple[State, Tensor, Info]:
        no_discs = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        games = Games(no_discs, no_discs.clone(), no_discs != 0)
        return self._show(games, no_discs.clone() if self.players == 2 else None)

    def transition(self, state: State, action: Tensor, noise: Tensor) -> Transition:
        before, seat = Games(*state[:3]), None
        if self.players == 1:
            games, won, lost, illegal = self._rules.play(
                before, action, noise[:, :1] >= self.blunder, noise[:, 1:]
            )
            reward = won.float() - (lost | illegal).float()
        else:
            games, won, illegal = self._rules.move(before, action)
            for_first = (won.float() - illegal.float()) * (1 - 2 * state[3])
            reward, seat = torch.stack([for_first, -for_first], 1), (1 - state[3]) * ~before.over
        state, observation, info = self._show(games, seat)
        return state, observation, reward, games.over, torch.zeros_like(won), info

    def render(self) -> tuple[Any, ...]:
        """Returns each board as text, with X for the first player's discs and O for the second's."""
        games, seats = (
            Games(*self.state[:3]),
            self.state[3].tolist() if self.players == 2 else [0] * self.num_envs,
        )
        boards = []
        for (own, other), seat in zip(self._rules.observation(games).numpy(force=True), seats, strict=True):
            cells = np.where(own, "XO"[seat], np.where(other, "OX"[seat], "."))
            boards.append("\n".join(" ".join(row) for row in [*cells[::-1], map(str, range(COLUMNS))]))
        return tuple(boards)

    def _show(self, games: Games, seat: Tensor | None) -> tuple[State, Tensor, Info]:
        observation, info = self._rules.observation(games), {"action_mask": self._rules.mask(games)}
        if seat is None:
            return tuple(games), observation, info
        return (*games, seat), observation, info | {"seat": seat}
