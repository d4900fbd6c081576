"""gymnasium's CartPole-v1, for many envs at once in torch."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlkit_envs.tensor_env import Info, TensorEnv, Transition

GRAVITY, FORCE, SECONDS = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
X_LIMIT, ANGLE_LIMIT = 2.4, math.radians(12)
_MOMENT = POLE_MASS * HALF_LENGTH

State = tuple[Tensor, Tensor, Tensor]


class TensorCartPoleEnv(TensorEnv):
    """The observation is the cart's position and speed, then the pole's angle and its rate, the spin.

    The state is that observation, the episode's steps so far, and 1 while the episode goes on, else 0.
    A captured step costs about the same for each operation, so small matrices pick and fill the columns,
    and hold the constant factors.
    """

    metadata = CartPoleEnv.metadata

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        max_episode_steps: int = 500,
        render_mode: str | None = None,
    ) -> None:
        if not 1 <= max_episode_steps <= 2**24:  # as far as float32 counts
            raise ValueError(f"max_episode_steps must be from 1 to {2**24}, not {max_episode_steps!r}")
        limits = np.array([X_LIMIT, np.inf, ANGLE_LIMIT, np.inf], np.float32)
        super().__init__(num_envs, device, Box(-2 * limits, 2 * limits), Discrete(2), noise_size=4)
        self.max_episode_steps, self.render_mode = max_episode_steps, render_mode
        self._painter: Any = CartPoleEnv(render_mode=render_mode)
        x, speed, angle, spin = torch.eye(4, dtype=torch.float32, device=self.device)[
            :, None
        ]  # each is [1, 4]
        self._angle, self._spin, self._each_column = angle, spin, x + speed + angle + spin
        self._pushes = x.new_tensor([-FORCE / _MOMENT, FORCE / _MOMENT])
        # What a step adds to the observation, for each unit of the observation and of the terms in `_moved`.
        self._by_observation = SECONDS * (speed.T @ x + spin.T @ angle)
        self._by_terms = SECONDS * torch.cat([_MOMENT / TOTAL_MASS * speed, spin])
        self._per_limit = torch.as_tensor(1 / limits, device=self.device).diag()

    def start(self, noise: Tensor) -> tuple[State, Tensor, Info]:
        observation, steps = _first_observation(noise), noise.new_zeros(self.num_envs)
        return (observation, steps, steps + 1), observation, {}

    def transition(self, state: State, action: Tensor, noise: Tensor) -> Transition:
        observation, steps, goes_on = state
        first = _first_observation(noise)
        moved = self._moved(observation, action)
        observation = first + (goes_on[:, None] @ self._each_column) * (moved - first)
        steps = (steps + 1) * goes_on
        limits_passed = (observation @ self._per_limit).abs().floor()
        terminated = (self._each_column @ limits_passed.T).flatten() > 0
        truncated = steps >= self.max_episode_steps
        state = observation, steps, (~(terminated | truncated)).float()
        return state, observation, goes_on, terminated, truncated, {}

    def render(self) -> tuple[Any, ...]:
        """gymnasium's picture, of the first env alone."""
        self._painter.state = self.state[0][0].numpy(force=True)
        return (self._painter.render(),)

    def close_extras(self, **kwargs: Any) -> None:
        self._painter.close()

    def _moved(self, observation: Tensor, action: Tensor) -> Tensor:
        """One Euler step. `push` is the force on the cart over `_MOMENT`, and `turn` the rate of the spin."""
        # Each is [1, num_envs]: onnxruntime is many times slower on a column.
        angle, spin = self._angle @ observation.T, self._spin @ observation.T
        sin, cos = angle.sin(), angle.cos()
        push = self._pushes.index_select(0, action) + spin * spin * sin
        turn = (GRAVITY * TOTAL_MASS / _MOMENT * sin - cos * push) / (
            4 / 3 * TOTAL_MASS / POLE_MASS - cos * cos
        )
        terms = torch.cat([push - turn * cos, turn])
        return observation.addmm(observation, self._by_observation).addmm(terms.T, self._by_terms)


def _first_observation(noise: Tensor) -> Tensor:
    return 0.1 * noise - 0.05
