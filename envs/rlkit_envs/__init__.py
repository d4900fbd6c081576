"""Task environments. Importing this registers them, so `rlkit_envs:JobShop-v0` is a gymnasium id."""

import gymnasium

from rlkit_envs.connect_four import ConnectFourVectorEnv
from rlkit_envs.job_shop import JobShopEnv
from rlkit_envs.recall import RecallEnv
from rlkit_envs.search_and_clear import SearchAndClearEnv
from rlkit_envs.steering import SteeringEnv

__all__ = ["ConnectFourVectorEnv", "JobShopEnv", "RecallEnv", "SearchAndClearEnv", "SteeringEnv"]

gymnasium.register("JobShop-v0", "rlkit_envs.job_shop:JobShopEnv")
gymnasium.register("Recall-v0", "rlkit_envs.recall:RecallEnv")
gymnasium.register(
    "SearchAndClear-v0", "rlkit_envs.search_and_clear:SearchAndClearEnv", max_episode_steps=200
)
gymnasium.register("Steering-v0", "rlkit_envs.steering:SteeringEnv", max_episode_steps=100)
gymnasium.register("ConnectFour-v0", vector_entry_point="rlkit_envs.connect_four:ConnectFourVectorEnv")
