"""Twin delayed DDPG (Fujimoto et al., 2018): a second critic, noise in the targets, and a delayed policy."""

from dataclasses import dataclass

from torch import Tensor

from rlkit.algos.ddpg import DDPG, DDPGSettings
from rlkit.algos.minibatch import Minibatch
from rlkit.settings import Count, NonNegative

_MAX_TARGET_NOISE = 0.5


@dataclass(frozen=True)
class TD3Settings(DDPGSettings):
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on a target's next action, which is clipped at 0.5."""
    policy_every: Count = 2
    """Steps of the critics for each one of the policy."""


class TD3(DDPG):
    """Twin delayed DDPG.

    `TD3(ActorQAgent(spec))` takes any field of `TD3Settings` as a keyword.
    """

    name = "td3"
    Settings = TD3Settings
    n_critics = 2
    settings: TD3Settings

    def next_value(self, minibatch: Minibatch) -> Tensor:
        encoded = self.target(minibatch.next_observation)
        noise = (self.settings.target_noise * minibatch.next_noise).clamp(
            -_MAX_TARGET_NOISE, _MAX_TARGET_NOISE
        )
        action = (self.target.gaussian(encoded)[0].tanh() + noise).clamp(-1, 1)
        return self.target.q_values(encoded, action, self.n_critics).amin(0)

    def _is_the_actors_turn(self) -> bool:
        return self.updates % self.settings.policy_every == 0
