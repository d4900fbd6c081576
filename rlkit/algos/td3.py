"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from rlkit import checks
from rlkit.algos.minibatch import Minibatch
from rlkit.algos.q_policy_gradient import QPolicyGradient, QPolicyGradientSettings
from rlkit.algos.schedules import Schedule, as_schedule, value_at

_MOST_TARGET_NOISE = 0.5


@dataclass(frozen=True)
class TD3Settings(QPolicyGradientSettings):
    """TD3. For noise, the bounds are -1 and 1. A schedule is a number, or linear:START:END:STEPS."""

    action_noise: Schedule = 0.1
    """The spread of the Gaussian noise that it explores with."""
    target_noise: float = 0.2
    """The spread of the noise on the next action in a target, which is cut at 0.5."""
    policy_every: int = 2
    """Steps of the critics for each one of the policy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, as_schedule, "action_noise")
        checks.fields(self, checks.number, "target_noise")
        checks.fields(self, checks.count, "policy_every")


class TD3(QPolicyGradient):
    """`TD3(ActorQAgent(spec))` takes any field of `TD3Settings`."""

    name = "td3"
    Settings: ClassVar[type[TD3Settings]] = TD3Settings

    def next_value(self, minibatch: Minibatch) -> Tensor:
        encoded = self.target(minibatch.next_observation)
        noise = (self.settings.target_noise * minibatch.next_noise).clamp(
            -_MOST_TARGET_NOISE, _MOST_TARGET_NOISE
        )
        action = (self.target.gaussian(encoded)[0].tanh() + noise).clamp(-1, 1)
        return self.target.q_values(encoded, action, self.n_critics).amin(0)  # type: ignore[no-any-return]

    def actor_loss(self, minibatch: Minibatch) -> tuple[Tensor, dict[str, Any]]:
        encoded = self.agent(minibatch.observation)
        loss = -self.agent.q_values(encoded, self.agent.gaussian(encoded)[0].tanh(), 1).mean()
        return loss, {"policy_loss": loss}

    def explore(self) -> dict[str, float]:
        std = value_at(self.settings.action_noise, self.steps)
        self.agent.explore(uniform=self._acts_at_random(), std=std)
        return {"action_noise": std}

    def _is_the_actors_turn(self) -> bool:
        return bool(self.updates % self.settings.policy_every == 0)
