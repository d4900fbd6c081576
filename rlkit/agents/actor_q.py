"""An agent for Box actions, with a policy and Q-function critics."""

from collections.abc import Sequence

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

    The policy is a tanh-squashed Gaussian. DDPG and TD3 use only its mean. DDPG uses only the first
    of the two critics. Any encoder is shared, and learns from the critics alone.
    """

    kind = "actor-q"
    Settings = NetworkSettings
    default_hidden = (256, 256)
    exploration: Tensor

    def explore(self, uniform: bool = False, by_policy: bool = False, std: float = 0.0) -> None:
        """Sets how to explore: uniformly at random, or with noise of `std` in the units of `Bounds`.

        The noise is added to a sample of the policy with `by_policy`, and otherwise to its greedy action.
        """
        self.exploration.copy_(torch.tensor([uniform, by_policy, std]), non_blocking=self.exploration.is_cuda)

    def forward(self, observation: Sequence[Tensor]) -> Encoded:
        """Returns the features of raw observations, for `gaussian` and `q_values`."""
        with self.autocast():
            return self.encode(observation)

    def gaussian(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """Returns the policy's mean and log standard deviation, before the tanh."""
        with self.autocast():
            mean, log_std = self.policy(encoded.dense, encoded.indices).chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def q_values(self, encoded: Encoded, scaled_action: Tensor, n_critics: int) -> Tensor:
        """Returns the Q-values [n_critics, N] of actions that are scaled to [-1, 1]."""
        dense = scaled_action if encoded.dense is None else torch.cat([encoded.dense, scaled_action], 1)
        with self.autocast():
            return torch.cat([self.critics[i](dense, encoded.indices) for i in range(n_critics)], 1).t()

    def act(
        self, observation: Sequence[Tensor], mask: Tensor | None, noise: Tensor | None, past: Past | None
    ) -> tuple[Tensor, Tensor, None]:
        mean, log_std = self.gaussian(self(observation))
        if noise is None:
            return self.bounds.action(mean.tanh()), mean, None
        uniform, by_policy, std = self.exploration
        chosen = ((mean + by_policy * log_std.exp() * noise).tanh() + std * noise).clamp(-1, 1)
        return self.bounds.action(torch.where(uniform > 0, torch.erf(noise / 2**0.5), chosen)), mean, None

    def estimate_value(self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None) -> Tensor:
        """The first critic's value of the greedy action. DDPG trains no other."""
        encoded = self(observation)
        return self.q_values(encoded, self.gaussian(encoded)[0].tanh(), 1)[0]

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
            self.features.head([*self.value_widths, 1], activation, None, size) for _ in range(2)
        )
