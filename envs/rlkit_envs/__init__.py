"""Task environments. Importing this registers them, so `rlkit_envs:JobShop-v0` is a gymnasium id."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from rlkit_envs.connect_four import ConnectFourVectorEnv
from rlkit_envs.job_shop import JobShopEnv
from rlkit_envs.recall import RecallEnv
from rlkit_envs.search_and_clear import SearchAndClearEnv
from rlkit_envs.steering import SteeringEnv
from rlkit_envs.travelling_salesman import TravellingSalesmanEnv

if TYPE_CHECKING:
    from rlkit_envs.tensor_cart_pole import TensorCartPoleEnv
    from rlkit_envs.tensor_connect_four import TensorConnectFourEnv
    from rlkit_envs.tensor_env import TensorEnv

__all__ = [
    "ConnectFourVectorEnv",
    "JobShopEnv",
    "RecallEnv",
    "SearchAndClearEnv",
    "SteeringEnv",
    "TensorCartPoleEnv",
    "TensorConnectFourEnv",
    "TensorEnv",
    "TravellingSalesmanEnv",
]

# These are imported on first use, so that the other envs need not wait for torch.
_IN_TORCH = {
    "TensorCartPoleEnv": "tensor_cart_pole",
    "TensorConnectFourEnv": "tensor_connect_four",
    "TensorEnv": "tensor_env",
}


def __getattr__(name: str) -> Any:
    if name not in _IN_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_IN_TORCH[name]}"), name)


gymnasium.register("JobShop-v0", "rlkit_envs.job_shop:JobShopEnv")
gymnasium.register("TravellingSalesman-v0", "rlkit_envs.travelling_salesman:TravellingSalesmanEnv")
gymnasium.register("Recall-v0", "rlkit_envs.recall:RecallEnv")
gymnasium.register(
    "SearchAndClear-v0", "rlkit_envs.search_and_clear:SearchAndClearEnv", max_episode_steps=200
)
gymnasium.register("Steering-v0", "rlkit_envs.steering:SteeringEnv", max_episode_steps=100)
gymnasium.register("ConnectFour-v0", vector_entry_point="rlkit_envs.connect_four:ConnectFourVectorEnv")
gymnasium.register(
    "TensorCartPole-v0",
    vector_entry_point="rlkit_envs.tensor_cart_pole:TensorCartPoleEnv",
    max_episode_steps=500,
    reward_threshold=475.0,
)
gymnasium.register(
    "TensorConnectFour-v0", vector_entry_point="rlkit_envs.tensor_connect_four:TensorConnectFourEnv"
)
