"""Looking inside an env: its wrappers, and the envs that a vector env is made of."""

from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import AsyncVectorEnv

# Where the wrappers of gymnasium and gym, of Stable-Baselines3, and `OldGymEnv` keep what they wrap.
_INNER = ("env", "venv", "old")


def is_a(env: Any, class_name: str) -> bool:
    """By name, so that the class's library need not be imported."""
    return class_name in [base.__name__ for base in type(env).__mro__]


def wrapper_chain(env: Any) -> list[Any]:
    """`env` and all that it wraps, from the outside in. It ends at the envs of a vector env."""
    chain: dict[int, Any] = {}
    while id(env) not in chain:
        chain[id(env)] = env
        own = getattr(
            env, "__dict__", {}
        )  # not its attributes, which many wrappers pass on to the env inside
        for name in _INNER:
            if name in own and hasattr(own[name], "step"):
                env = own[name]
                break
    return list(chain.values())


def local_envs(env: Any) -> list[Any]:
    """The single envs of a vector env, if they are in this process."""
    base = wrapper_chain(env)[-1]
    return list(base.envs) if is_a(base, "SyncVectorEnv") or is_a(base, "DummyVecEnv") else []


def remote_caller(env: Any) -> Callable[..., Any] | None:
    """If a vector env has its envs in other processes: what calls a method of each, by name."""
    base = wrapper_chain(env)[-1]
    if isinstance(base, AsyncVectorEnv):
        return base.call
    return base.env_method if is_a(base, "SubprocVecEnv") else None


def all_layers(env: Any) -> Iterator[Any]:
    """Every wrapper and env in this process."""
    yield from wrapper_chain(env)
    for inner in local_envs(env):
        yield from wrapper_chain(inner)
