"""Task environments. Importing this registers them, so `rlkit_envs:JobShop-v0` is a gymnasium id."""

import gymnasium

from rlkit_envs.connect_four import ConnectFourVectorEnv
from rlkit_envs.job_shop import JobShopEnv

__all__ = ["ConnectFourVectorEnv", "JobShopEnv"]

gymnasium.register("JobShop-v0", "rlkit_envs.job_shop:JobShopEnv")
gymnasium.register("ConnectFour-v0", vector_entry_point="rlkit_envs.connect_four:ConnectFourVectorEnv")
