"""An agent for a Box, with a policy and critics that value its actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlkit.agents.network_agent import NetworkAgent
from rlkit.agents.settings import NetworkSettings
from rlkit.buffers import Array
from rlkit.distributions.box import Bounds
from rlkit.errors import UsageError
from rlkit.models import Encoded, Past

LOG_STD_RANGE = -20.0, 2.0


class ActorQAgent(NetworkAgent):
    """For DDPG, TD3 and SAC. See `NetworkAgent` for the arguments.

    The policy is the tanh of a Gaussian, of which DDPG and TD3 use only the mean. DDPG uses only the first
    of the two critics. Any encoder is shared, and learns from the critics alone.
    """

    kind = "actor-q"
    Settings = NetworkSettings
    default_hidden = (256, 256)
    exploration: Tensor

    def explore(self, uniform: bool = False, by_policy: bool = False, std: float = 0.0) -> None:
        """Act uniformly at random, or sample the policy; and add noise, in the units of `Bounds`."""
        self.exploration.copy_(torch.tensor([uniform, by_policy, std]), non_blocking=self.exploration.is_cuda)

    def forward(self, observation: Sequence[Tensor]) -> Encoded:
        with self.autocast():
            return self.encode(observation)

    def gaussian(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """The mean and log spread, before the tanh."""
        with self.autocast():
            mean, log_std = self.policy(encoded.dense, encoded.indices).chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def q_values(self, encoded: Encoded, scaled_action: Tensor, n_critics: int) -> Tensor:
        """[n_critics, N]"""
        dense = scaled_action if encoded.dense is None else torch.cat([encoded.dense, scaled_action], 1)
        with self.autocast():
            return torch.cat([self.critics[i](dense, encoded.indices) for i in range(n_critics)], 1).t()

    def act(
        self, observation: Sequence[Tensor], mask: Tensor | None, noise: Tensor | None, past: Past | None
    ) -> tuple[Any, Tensor, None]:
        mean, log_std = self.gaussian(self(observation))
        if noise is None:
            return self.bounds.action(mean.tanh()), mean, None
        uniform, by_policy, std = self.exploration
        chosen = ((mean + by_policy * log_std.exp() * noise).tanh() + std * noise).clamp(-1, 1)
        return self.bounds.action(torch.where(uniform > 0, torch.erf(noise / 2**0.5), chosen)), mean, None

    def learning_outputs(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> Sequence[Tensor]:
        encoded = self(observation)
        return [self.q_values(encoded, self.gaussian(encoded)[0], len(self.critics))]

    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        return generator.standard_normal((rows, self.noise_size))

    def _may_lack_hidden_layers(self) -> bool:
        return False  # a critic would be linear in the action

    def _build_heads(self, hidden: Sequence[int]) -> None:
        space, activation = self.spec.bounded_action_space, self.settings.activation
        if not isinstance(space, Box):
            raise UsageError(
                f"DDPG, TD3 and SAC climb a value's gradient, so they need a Box, not {space}. "
                "PPO and A2C take any space, and DQN and R2D1 a Discrete."
            )
        self.bounds = Bounds(space.low, space.high, needed_by="DDPG, TD3 or SAC")
        self.noise_size = size = self.bounds.size
        self.register_buffer("exploration", torch.tensor([1.0, 0.0, 0.0]))
        self.policy = self.features.head([*hidden, 2 * size], activation, None)
        self.critics = nn.ModuleList(
            self.features.head([*hidden, 1], activation, None, size) for _ in range(2)
        )
