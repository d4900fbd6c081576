"""The quirks of vector envs: gymnasium's own, ALE's and envpool's."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Space, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from rlkit import seeding
from rlkit.adapters import spaces
from rlkit.adapters.masks import METHOD
from rlkit.errors import UsageError


def is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env.unwrapped).__mro__)


def steps_all_at_once(env: Any) -> bool:
    """ALE and envpool can also return whichever few envs are ready first."""
    settings = env.unwrapped.config if is_envpool(env) else vars(env.unwrapped)
    return bool(settings.get("batch_size", env.num_envs) == env.num_envs)


def resets_on_the_same_step(env: Any) -> bool:
    # The attribute comes first, because some envs write their mode into metadata that their class shares.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
    if AutoresetMode(mode) is AutoresetMode.DISABLED:
        raise UsageError(
            "This vector env never resets by itself. Give it the autoreset mode NextStep or SameStep."
        )
    return AutoresetMode(mode) is AutoresetMode.SAME_STEP


def reset_with_seeds(env: Any, seed: int, columns: range) -> tuple[Any, Any]:
    """Where an env takes a seed for each column it gets them, as one seed would become seed + i."""
    seeds = (seeding.derive_seeds(seed, seeding.Stream.ENV, column)[0] for column in columns)
    given: Any
    if is_envpool(env):
        given = None  # it was seeded when it was made
    elif isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        given = list(seeds)
    else:
        given = np.array(list(seeds)) if hasattr(env.unwrapped, "ale") else next(seeds)
    observation, info = env.reset(seed=given)
    return observation, info


def mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives all of the env's masks: its own method, a wrapper's, or that of each env inside it."""
    while not hasattr(env, METHOD) and isinstance(env, VectorWrapper):
        env = env.env
    if hasattr(env, METHOD):
        return getattr(env, METHOD)  # type: ignore[no-any-return]
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and env.call("has_wrapper_attr", METHOD)[0]:
        return lambda: list(env.call(METHOD))
    return None


def observation_of(batch: Any, i: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: observation_of(part, i) for key, part in batch.items()}
    return tuple(observation_of(part, i) for part in batch) if isinstance(batch, tuple) else batch[i]


def mask_of(masks: Any, i: int, space: Space[Any]) -> Any:
    """One env's raw mask. A Dict or Tuple action's may be batched part by part."""
    parts = dict(spaces.children(space) or ())
    if isinstance(masks, Mapping):
        marked = {f"_{key}" for key in masks}
        return {key: mask_of(masks[key], i, parts.get(key, space)) for key in masks if key not in marked}
    if isinstance(masks, tuple) and isinstance(space, Tuple):
        return tuple(mask_of(mask, i, parts.get(key, space)) for key, mask in enumerate(masks))
    return None if masks is None else masks[i]


def info_of(info: Mapping[Any, Any], i: int, n_envs: int) -> dict[Any, Any]:
    """One env's part of a vector env's info, in which `_key` says which envs have `key`."""
    own = {}
    for key, value in info.items():
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_marker or (f"_{key}" in info and not info[f"_{key}"][i]):
            continue
        if isinstance(value, Mapping):
            own[key] = info_of(value, i, n_envs)
        else:
            own[key] = value[i] if isinstance(value, np.ndarray) and value.shape[:1] == (n_envs,) else value
    return own


class FirstOfVector(gymnasium.Env[Any, Any]):
    """A vector env seen as its first env: to find its spec and, if it has no other, to evaluate."""

    def __init__(self, env: Any) -> None:
        self._env, self.metadata = env, env.metadata
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        if masks := mask_method(env):
            setattr(self, METHOD, lambda: mask_of(masks(), 0, self.action_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self._env.reset(seed=None if is_envpool(self._env) else seed)
        return observation_of(observation, 0), info_of(info, 0, 1)

    def render(self) -> Any:
        return self._env.render()[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        empty: Any = create_empty_array(self.action_space, 1)
        batch = concatenate(self.action_space, [action], empty)
        observation, reward, terminated, truncated, info = self._env.step(batch)
        return observation_of(observation, 0), reward[0], terminated[0], truncated[0], info_of(info, 0, 1)
