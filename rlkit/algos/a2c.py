"""Advantage actor-critic (Mnih et al., 2016)."""

import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from rlkit.algos.ppo import PPO, PPOSettings
from rlkit.algos.schedules import Linear, Schedule


@dataclass(frozen=True)
class A2CSettings(PPOSettings):
    """A2C. A schedule is a number, or linear:START:END:STEPS."""

    lr: Schedule = 1e-3
    """Adam's learning rate. With --steps, the command line's default falls from 2e-3 to 1e-4 over them."""
    # These are what makes it A2C, and so are not settings.
    epochs: ClassVar[int] = 1  # type: ignore[misc]
    minibatch_size: ClassVar[int] = sys.maxsize  # type: ignore[misc]
    clip_range: ClassVar[float] = 0.2  # type: ignore[misc]
    target_kl: ClassVar[None] = None  # type: ignore[misc]


class A2C(PPO):
    """One gradient step on each whole batch. The ratio is 1 there, so PPO's gradient is the plain one."""

    name = "a2c"
    Settings = A2CSettings

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        return {"n_envs": 16, "horizon": 8, "algo": {"lr": Linear(2e-3, 1e-4, steps)} if steps else {}}
