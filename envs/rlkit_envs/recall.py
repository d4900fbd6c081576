"""A masked task that cannot be solved without memory."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

DOORS, WAYS = 4, 2
CORRIDOR, HALL = DOORS, DOORS + 1


class RecallEnv(gymnasium.Env[int, int]):
    """The first observation names one of 4 doors. A corridor of `length` to twice as many steps follows,
    in which only ways forward are legal, and then a hall.

    There the named door and two others are legal, and the named one pays 1. So the best mean return is 1,
    and without memory it is 1/3. An illegal action raises.
    """

    def __init__(self, length: int = 5) -> None:
        if not isinstance(length, int) or length < 1:
            raise ValueError(f"length must be a whole number from 1, not {length!r}")
        self._length = length
        self.observation_space, self.action_space = Discrete(HALL + 1), Discrete(DOORS + WAYS)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._door = int(self.np_random.integers(DOORS))
        self._left = int(self.np_random.integers(self._length, 2 * self._length + 1)) + 1
        return self._door, self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not self._legal[action]:
            raise ValueError(f"action {action} is not legal now")
        if not self._left:
            return HALL, float(action == self._door), True, False, {"success": action == self._door}
        self._left -= 1
        return CORRIDOR if self._left else HALL, 0.0, False, False, self._info()

    def _info(self) -> dict[str, Any]:
        self._legal = np.zeros(DOORS + WAYS, bool)
        if self._left:
            self._legal[DOORS + self.np_random.integers(WAYS)] = True
        else:
            self._legal[:DOORS] = True
            self._legal[(self._door + self.np_random.integers(1, DOORS)) % DOORS] = False
        return {"action_mask": self._legal.copy()}
