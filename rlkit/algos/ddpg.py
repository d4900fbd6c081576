"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from dataclasses import dataclass
from typing import ClassVar

from rlkit.algos.td3 import TD3, TD3Settings


@dataclass(frozen=True)
class DDPGSettings(TD3Settings):
    """DDPG. For noise, the bounds are -1 and 1. A schedule is a number, or linear:START:END:STEPS."""

    target_noise: ClassVar[float] = 0.0  # type: ignore[misc]
    policy_every: ClassVar[int] = 1  # type: ignore[misc]


class DDPG(TD3):
    """TD3 without its three changes: the second critic, the noise in targets and the delay."""

    name = "ddpg"
    Settings = DDPGSettings
    n_critics = 1
