"""The algorithms, one per file, and the parts that they share."""

from rlkit.algos.a2c import A2C
from rlkit.algos.base import Algo, AlgoSettings
from rlkit.algos.ddpg import DDPG
from rlkit.algos.dqn import DQN
from rlkit.algos.minibatch import Minibatch
from rlkit.algos.ppo import PPO
from rlkit.algos.r2d1 import R2D1
from rlkit.algos.rollout import Rollout
from rlkit.algos.sac import SAC
from rlkit.algos.schedules import Linear
from rlkit.algos.td3 import TD3

ALGORITHMS: dict[str, type[Algo]] = {kind.name: kind for kind in (PPO, A2C, DQN, R2D1, DDPG, TD3, SAC)}
"""The algorithms that the command line knows by name. Any other is given as module:Class."""

__all__ = [
    "A2C",
    "ALGORITHMS",
    "DDPG",
    "DQN",
    "PPO",
    "R2D1",
    "SAC",
    "TD3",
    "Algo",
    "AlgoSettings",
    "Linear",
    "Minibatch",
    "Rollout",
]
