"""The base of vector envs in torch whose step is a pure function."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from gymnasium.spaces import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

Info = dict[str, Any]
Transition = tuple[Any, Any, Tensor, Tensor, Tensor, Info]
"""The state, the observation, the reward, terminated, truncated and the info."""


class TensorEnv(VectorEnv[Any, Any, Any], ABC):
    """Subclass it, and write `start` and `transition`. A sampler can then capture the step with the policy.

    The spaces are those of one env. `noise_size` is how many random numbers one env takes a step.
    """

    state: Any
    """All that changes from step to step: a tensor, or a tuple of tensors, each [num_envs, ...]."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        observation_space: Space[Any],
        action_space: Space[Any],
        noise_size: int,
    ) -> None:
        self.num_envs, self.device, self.noise_size = num_envs, torch.device(device), noise_size
        self.metadata = {**self.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self.generator = torch.Generator(self.device)
        self.generator.seed()

    @abstractmethod
    def start(self, noise: Tensor) -> tuple[Any, Any, Info]:
        """The state, the observation and the info of a new episode in every env."""

    @abstractmethod
    def transition(self, state: Any, action: Any, noise: Tensor) -> Transition:
        """One step of every env. `noise` is [num_envs, noise_size], uniform in [0, 1).

        It must not change its arguments or the env, draw random numbers, or branch on a tensor. An env
        whose episode ended at the last step ignores its action, and gives the first observation of a new
        episode, a reward of 0 and neither flag.
        """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if options:
            raise ValueError(f"{type(self).__name__} takes no options at a reset, but got {options!r}")
        if seed is not None:
            self.generator.manual_seed(int(seed))
        self.state, observation, info = self.start(self._noise())
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
        result = self.transition(self.state, self._on_device(actions), self._noise())
        self.state = result[0]
        if self.render_mode == "human":
            self.render()
        return result[1:]

    # Tells a sampler that it may call `transition` itself. A `step` that overrides this one lacks the mark.
    step.only_calls_transition = True  # type: ignore[attr-defined]

    def _noise(self) -> Tensor:
        return torch.rand(
            self.num_envs, self.noise_size, generator=self.generator, dtype=torch.float32, device=self.device
        )

    def _on_device(self, actions: Any) -> Any:
        if isinstance(actions, dict):
            return {key: self._on_device(part) for key, part in actions.items()}
        if isinstance(actions, tuple):
            return tuple(map(self._on_device, actions))
        return torch.as_tensor(actions, device=self.device)
