"""Many games of Connect Four at once, in numpy, against a scripted opponent."""

from typing import Any

import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from rlkit_envs.connect_four_rules import COLUMNS, Games, Rules, checked_blunder, spaces

Array = NDArray[Any]


class ConnectFourVectorEnv(VectorEnv[Array, Array, Array]):
    """The agent moves first, and gets 1 for a win, -1 for a loss and 0 otherwise.

    The observation is [2, 6, 7]: its own discs, then the opponent's, with row 0 at the bottom. A full
    column is masked, and playing one raises. The opponent wins if it can, else blocks a win, else plays
    at random; with probability `blunder` it plays at random anyway. Games reset on the next step.
    """

    def __init__(self, num_envs: int = 1, blunder: float = 0.2) -> None:
        self.num_envs, self.blunder, self._rules = num_envs, checked_blunder(blunder), Rules(np.asarray)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        if seed is not None:
            self.np_random, _ = seeding.np_random(seed)
        no_discs = np.zeros(self.num_envs, np.int64)
        self._games = Games(no_discs, no_discs, no_discs != 0)
        return self._rules.observation(self._games), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        actions = np.asarray(actions)
        is_alert = self.np_random.random((self.num_envs, 1)) >= self.blunder
        whims = self.np_random.random((self.num_envs, COLUMNS))
        games, won, lost, illegal = self._rules.play(self._games, actions, is_alert, whims)
        if illegal.any():
            raise ValueError(f"column {actions[illegal][0]} cannot be played in game {illegal.argmax()}")
        self._games, reward = games, won.astype(np.float32) - lost
        return self._rules.observation(games), reward, games.over.copy(), np.zeros(self.num_envs, bool), {}

    def action_masks(self) -> Array:
        return self._rules.mask(self._games)  # type: ignore[no-any-return]
