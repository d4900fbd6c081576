"""Advantage actor-critic (Mnih et al., 2016): one gradient step on each whole batch."""

import sys
from dataclasses import dataclass

from rlkit.algos.minibatch import Minibatch
from rlkit.algos.objective import LossAndStats
from rlkit.algos.on_policy import OnPolicy, OnPolicySettings
from rlkit.algos.schedules import Linear, Schedule
from rlkit.settings import AUTO

# A2C takes too few steps for a Gaussian to narrow, so each step of log_std is scaled by this factor.
_LOG_STD_SPEED = 5.0


@dataclass(frozen=True)
class A2CSettings(OnPolicySettings):
    lr: Schedule = AUTO
    """Adam's learning rate. Default: from 2e-3 to 1e-4 over planned_steps."""


class A2C(OnPolicy):
    """Advantage actor-critic: one gradient step on each batch.

    `A2C(agent, lr=1e-3)` takes any field of `A2CSettings` as a keyword.
    """

    name = "a2c"
    Settings = A2CSettings

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        return {"n_envs": 16, "horizon": 8}

    def defaults(self) -> dict[str, object]:
        return super().defaults() | {"lr": Linear(2e-3, 1e-4, self.planned_steps)}

    def loss(self, minibatch: Minibatch) -> LossAndStats:
        log_prob, entropy, value = self.agent.score(
            minibatch.observation, minibatch.mask, minibatch.action, minibatch.past
        )
        weight = minibatch.weight
        policy_loss = -(weight * minibatch.advantage * log_prob).mean()
        value_loss = (weight * (value - minibatch.target).square()).mean()
        entropy = (weight * entropy).mean()
        loss = policy_loss + self.settings.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _optimize(self) -> None:
        objective, parameters = self.objectives["loss"], self.agent.distribution.named_parameters()
        speeds_up = self.settings.scale_actions and not self.make_optimizer
        log_stds = [p.detach() for name, p in parameters if speeds_up and name.endswith("log_std")]
        before = [log_std.clone() for log_std in log_stds]
        (whole_batch,) = self.rollout.minibatches(self.generator())
        objective.backward(whole_batch)
        objective.step(self.lr)
        self.updates += 1
        for log_std, old in zip(log_stds, before, strict=True):
            log_std.lerp_(old, 1 - _LOG_STD_SPEED)

    def _minibatch_size(self) -> int:
        return sys.maxsize
