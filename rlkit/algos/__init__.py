"""Algorithms, one to a file, and the pure functions that they are made of."""

from typing import Any

from rlkit.algos.a2c import A2C
from rlkit.algos.base import Algo
from rlkit.algos.ppo import PPO
from rlkit.algos.schedules import Linear

ALGORITHMS: dict[str, Any] = {kind.name: kind for kind in (PPO, A2C)}
"""Each also names its `Settings` and its `Agent`, and has `run_defaults`."""

__all__ = ["A2C", "ALGORITHMS", "PPO", "Algo", "Linear"]
