"""Advantage actor-critic (Mnih et al., 2016)."""

import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from rlkit.algos.ppo import PPO, PPOSettings
from rlkit.algos.schedules import Linear, Schedule
from rlkit.buffers import Batch

# A2C takes so few steps that, at the others' rate, a Gaussian's spread would hardly narrow.
_SPREAD_SPEED = 5.0


@dataclass(frozen=True)
class A2CSettings(PPOSettings):
    """A2C. A schedule is a number, or linear:START:END:STEPS."""

    lr: Schedule | None = None
    """Adam's learning rate. Default: from 2e-3 to 1e-4 over planned_steps."""
    # These are what makes it A2C, and so are not settings.
    epochs: ClassVar[int] = 1  # type: ignore[misc]
    minibatch_size: ClassVar[int] = sys.maxsize  # type: ignore[misc]
    clip_range: ClassVar[float] = 0.2  # type: ignore[misc]
    target_kl: ClassVar[None] = None  # type: ignore[misc]


class A2C(PPO):
    """One gradient step on each whole batch. The ratio is 1 there, so PPO's gradient is the plain one."""

    name = "a2c"
    Settings = A2CSettings
    takes_tensors = True

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        return {"n_envs": 16, "horizon": 8}

    def learn(self, batch: Batch) -> dict[str, float]:
        is_hastened = self.settings.scale_actions and not self.make_optimizer
        spreads = [
            p.detach()
            for name, p in self.agent.distribution.named_parameters()
            if is_hastened and name.endswith("log_std")
        ]
        before = [spread.clone() for spread in spreads]
        stats = super().learn(batch)
        for spread, old in zip(spreads, before, strict=True):
            spread.lerp_(old, 1 - _SPREAD_SPEED)
        return stats

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"lr": Linear(2e-3, 1e-4, self.planned_steps)}
