"""Many games of Connect Four at once, in numpy, against a scripted opponent."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

ROWS, COLUMNS = 6, 7

Array = NDArray[Any]

# A player's discs are the bits of one integer, column by column from the bottom up. Each column has
# a spare bit on top that is never set, so that no line runs from one column into the next.
_CELLS = 1 << (np.arange(ROWS)[:, None] + (ROWS + 1) * np.arange(COLUMNS))
_BOTTOM, _WHOLE_COLUMNS = _CELLS[0], _CELLS.sum(0)
_DIRECTIONS = (1, ROWS, ROWS + 1, ROWS + 2)


def _has_four(discs: Array) -> Array:
    lines = np.zeros_like(discs)
    for step in _DIRECTIONS:
        pairs = discs & (discs >> step)
        lines |= pairs & (pairs >> 2 * step)
    return lines != 0  # type: ignore[no-any-return]


class ConnectFourVectorEnv(VectorEnv[Array, Array, Array]):
    """The agent moves first, and gets 1 for a win, -1 for a loss and 0 otherwise.

    The observation is [2, 6, 7]: its own discs, then the opponent's, with row 0 at the bottom. A full
    column is masked, and playing one raises. The opponent wins if it can, else blocks a win, else plays
    at random; with probability `blunder` it plays at random anyway. Games reset on the next step.
    """

    def __init__(self, num_envs: int = 1, blunder: float = 0.2) -> None:
        if not 0 <= blunder <= 1:
            raise ValueError(f"blunder must be from 0 to 1, not {blunder!r}")
        self.num_envs, self.blunder = num_envs, blunder
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = Box(0, 1, (2, ROWS, COLUMNS), np.bool_)
        self.single_action_space = Discrete(COLUMNS)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        if seed is not None:
            self.np_random, _ = seeding.np_random(seed)
        self._discs = np.zeros((2, self.num_envs), np.int64)
        self._over = np.zeros(self.num_envs, bool)
        return self._observation(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        games, playing, actions = np.arange(self.num_envs), ~self._over, np.asarray(actions)
        self._discs[:, self._over] = 0
        ours, theirs = self._discs
        move = self._free_cells()[games, actions % COLUMNS] * playing
        illegal = playing & ((move == 0) | (actions % COLUMNS != actions))
        if illegal.any():
            raise ValueError(f"column {actions[illegal][0]} cannot be played in game {illegal.argmax()}")
        ours |= move
        won = _has_four(ours)

        free = self._free_cells()
        urgency = 2 * _has_four(theirs[:, None] | free) + _has_four(ours[:, None] | free)
        is_alert = self.np_random.random((self.num_envs, 1)) >= self.blunder
        preference = np.where(free != 0, urgency * is_alert + self.np_random.random(free.shape), -1)
        theirs |= free[games, preference.argmax(1)] * (playing & ~won)
        lost = _has_four(theirs)

        self._over = won | lost | ~self.action_masks().any(1)
        reward = won.astype(np.float32) - lost
        return self._observation(), reward, self._over.copy(), np.zeros(self.num_envs, bool), {}

    def action_masks(self) -> Array:
        return self._free_cells() != 0  # type: ignore[no-any-return]

    def _free_cells(self) -> Array:
        """[games, columns]: the bit of each column's lowest empty cell, or 0 if it is full."""
        taken = self._discs[0] | self._discs[1]
        return (taken[:, None] + _BOTTOM) & _WHOLE_COLUMNS  # type: ignore[no-any-return]

    def _observation(self) -> Array:
        return (self._discs.T[:, :, None, None] & _CELLS) != 0  # type: ignore[no-any-return]
