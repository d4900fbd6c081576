"""Algorithms, one to a file, and the pure functions that they are made of."""

from rlkit.algos.base import Algo
from rlkit.algos.ppo import PPO, PPOSettings
from rlkit.algos.schedules import Linear

__all__ = ["PPO", "Algo", "Linear", "PPOSettings"]
