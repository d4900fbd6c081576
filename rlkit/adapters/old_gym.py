"""Adapts envs written for the old `gym` package to gymnasium's API."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.spaces import Dict, Tuple

from rlkit.adapters import spaces, values
from rlkit.adapters.spaces import Env
from rlkit.adapters.vector import FirstOfVector
from rlkit.adapters.wrappers import wrapper_chain


def is_current(env_class: type) -> bool:
    """Whether the class follows gymnasium's API, in which `reset` takes a seed."""
    return issubclass(env_class, gymnasium.Env) and _takes_seed(
        env_class.reset, inspect.Parameter.VAR_KEYWORD
    )


def as_gymnasium(env: Any) -> Env:
    return env if is_current(type(env)) else OldGymEnv(env)


def innermost(env: Env) -> object:
    """Returns the user's env, beneath all wrappers and adapters."""
    env = env.unwrapped
    if isinstance(env, FirstOfVector):
        return wrapper_chain(env)[-1]
    return getattr(env.old, "unwrapped", env.old) if isinstance(env, OldGymEnv) else env


def _takes_seed(reset: Callable[..., object], or_kind: int | None = None) -> bool:
    parameters = inspect.signature(reset).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is or_kind for parameter in parameters)


class OldGymEnv(gymnasium.Env[Any, Any]):
    """Accepts a `reset` with or without a seed and info, and a `step` that returns four or five values."""

    def __init__(self, env: Any) -> None:
        self.old = env
        self.metadata = {"tags": (getattr(env, "metadata", None) or {}).get("tags", {})}
        self.observation_space = spaces.from_json(spaces.to_json(env.observation_space, "observation_space"))
        self.action_space = spaces.from_json(spaces.to_json(env.action_space, "action_space"))

    def __getattr__(self, name: str) -> object:
        if name == "old" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.old, name)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[object, dict[str, Any]]:
        env, keywords = self.old, {}
        if seed is not None:
            super().reset(seed=seed)
            if hasattr(env.action_space, "seed"):
                env.action_space.seed(int(self.np_random.integers(2**31)))
            # Old wrappers forward every keyword, so the innermost env must accept `seed` as well.
            inner = getattr(env, "unwrapped", env)
            if _takes_seed(inner.reset) and _takes_seed(env.reset, inspect.Parameter.VAR_KEYWORD):
                keywords["seed"] = seed
            elif isinstance(env, gymnasium.Env) and not hasattr(env, "seed"):
                gymnasium.Env.reset(env, seed=seed)
            elif callable(getattr(env, "seed", None)):
                env.seed(seed)
        result = env.reset(**keywords)
        return result if self._has_info(result) else (result, {})

    def step(self, action: object) -> tuple[object, Any, bool, bool, Any]:
        result = self.old.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 4):
            return values.read_step(result)
        observation, reward, done, info = result
        done, info = values.read_flag(done, "done"), values.read_info(info or None)
        truncated = done and values.read_flag(info.get("TimeLimit.truncated"), "TimeLimit.truncated")
        return observation, reward, done and not truncated, truncated, info

    def close(self) -> None:
        if hasattr(self.old, "close"):
            self.old.close()

    def _has_info(self, result: object) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
            return False
        # An observation can itself be a pair that ends in a dict.
        space = self.observation_space
        last = space[1] if isinstance(space, Tuple) and len(space) == 2 else None
        return not (isinstance(last, Dict) and set(last.keys()) == set(map(str, result[1] or ())))
