"""A vehicle with inertia, and the low-level task of steering it to a point."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

FIELD = 20.0
"""The side of the square that goals lie in. Top speed is 1 a tick."""
_THRUST, _NEAR = 0.5, 1.0

Controller = Callable[[NDArray[np.float32]], Sequence[float]]
"""From an observation of `SteeringEnv` to its action, as `rlkit.load_policy(run).act` is."""


class Vehicle:
    """Points of the plane are complex numbers."""

    def __init__(self, position: complex) -> None:
        self.position, self.velocity = position, 0j

    def view(self, goal: complex) -> NDArray[np.float32]:
        offset = goal - self.position
        return np.array([offset.real, offset.imag, self.velocity.real, self.velocity.imag], np.float32)

    def is_at(self, goal: complex) -> bool:
        return abs(goal - self.position) < _NEAR

    def tick(self, action: Sequence[float]) -> None:
        self.velocity = _at_most_1(self.velocity + _THRUST * _at_most_1(complex(*action)))
        self.position += self.velocity


def scripted_controller(observation: NDArray[np.float32]) -> Sequence[float]:
    """Thrusts so as to head straight for the goal at top speed."""
    x, y, vx, vy = observation.tolist()
    thrust = _at_most_1((_at_most_1(complex(x, y)) - complex(vx, vy)) / _THRUST)
    return thrust.real, thrust.imag


def _at_most_1(vector: complex) -> complex:
    return vector / max(1.0, abs(vector))


class SteeringEnv(gymnasium.Env[NDArray[np.float32], NDArray[np.float32]]):
    """Observes the goal's offset and its own velocity, and sets the thrust. A tick pays the distance that
    it gained, less 1."""

    def __init__(self) -> None:
        self.observation_space = Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = Box(-1, 1, (2,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        start, self._goal = (complex(*self.np_random.uniform(0, FIELD, 2)) for _ in range(2))
        self._vehicle = Vehicle(start)
        return self._vehicle.view(self._goal), {}

    def step(self, action: Any) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        vehicle, before = self._vehicle, abs(self._goal - self._vehicle.position)
        vehicle.tick(action)
        gained = before - abs(self._goal - vehicle.position)
        return vehicle.view(self._goal), gained - 1, vehicle.is_at(self._goal), False, {}
