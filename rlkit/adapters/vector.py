"""The quirks of vector envs: gymnasium's own, ALE's, envpool's, and simulators in torch."""

import traceback
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from rlkit import seeding
from rlkit.adapters import masks, spaces, values
from rlkit.adapters.conversion import as_arrays, as_tensors, device_of
from rlkit.adapters.sb3 import FromVecEnv
from rlkit.adapters.spaces import Space
from rlkit.adapters.vector_info import batched_info, info_of, split_at_reset
from rlkit.adapters.wrappers import OwnRewards, is_a, local_envs, wrapper_chain
from rlkit.errors import UsageError, describe


def is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env.unwrapped).__mro__)


def steps_all_at_once(env: Any) -> bool:
    """ALE and envpool can also return whichever few envs are ready first."""
    settings = env.unwrapped.config if is_envpool(env) else vars(env.unwrapped)
    return bool(settings.get("batch_size", env.num_envs) == env.num_envs)


def autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first, because some envs write their mode into metadata that their class shares.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
    return AutoresetMode(mode)


def reset_with_seeds(env: Any, seed: int, columns: range) -> tuple[Any, Any]:
    """Where an env takes a seed for each column it gets them, as one seed would become seed + i."""
    takes_a_list = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv | FromVecEnv)
    is_ale = hasattr(env.unwrapped, "ale")
    seeded = columns if takes_a_list or is_ale or local_envs(env) else columns[:1]
    seeds = [seeding.derive_seeds(seed, seeding.Stream.ENV, column)[0] for column in seeded]
    given: Any
    if is_envpool(env):
        given = None  # it was seeded when it was made
    elif takes_a_list:
        given = seeds
    else:
        given = np.array(seeds) if is_ale else seeds[0]
    for inner, own_seed in zip(local_envs(env), seeds, strict=False):
        spaces.seed_spaces(inner, own_seed)
    observation, info = _reset(env, seed=given)
    return observation, batched_info(info, env.num_envs)


def _reset(env: Any, **keywords: Any) -> Any:
    try:
        return env.reset(**keywords)
    except Exception as error:
        name_the_field(error, env)
        raise


def step(
    env: Any, actions: Any, own_rewards: OwnRewards | None = None, device: torch.device | None = None
) -> tuple[Any, Any, Any, Any, Any]:
    """An env whose observations are on `device` gets its actions there."""
    actions = actions if device is None else as_tensors(actions, device)
    try:
        result = env.step(actions) if own_rewards is None else own_rewards.step(actions)
    except Exception as error:
        name_the_field(error, env)
        raise
    return values.five_values(result)


def mask_method(env: Any, name: str) -> Callable[[], Any] | None:
    """What gives all of the env's masks: its own method, a wrapper's, or that of each env inside it."""
    chain = [layer for layer in wrapper_chain(env) if hasattr(layer, "num_envs")]
    for layer in chain:
        if hasattr(layer, name):
            return masks.mask_method(partial(getattr, layer, name), name)
    base = chain[-1]
    if inner := local_envs(env):
        methods = [method for one in inner if (method := masks.env_mask_method(one, name))]
        return (lambda: [method() for method in methods]) if methods else None
    if isinstance(base, AsyncVectorEnv) and base.call("has_wrapper_attr", name)[0]:
        # `call` also fetches a plain attribute, which may be a setting and no mask.
        is_mask = name == masks.METHOD or masks.mask_method(lambda: base.call(name)[0], name)
        return (lambda: list(base.call(name))) if is_mask else None
    if is_a(base, "VecEnv") and base.has_attr(name):
        # To fetch a method is to pickle its env, which is avoided where the name says that it is one.
        found = (lambda: None) if name == masks.METHOD else base.get_attr(name, 0)[0]
        if masks.mask_method(lambda: found, name):
            return lambda: list(base.env_method(name) if callable(found) else base.get_attr(name))
    return None


def row_of(batch: Any, i: int, n_envs: int, name: str) -> Any:
    has_length = isinstance(batch, Sized) and getattr(batch, "ndim", 1) > 0
    if has_length and len(batch) == n_envs and hasattr(batch, "__getitem__"):
        return batch[i]
    if n_envs > 1:
        raise UsageError(f"{name} needs an entry for each of the {n_envs} envs, but is {batch!r:.200}")
    return batch


def observation_of(batch: Any, i: int, n_envs: int, space: Any, name: str = "observation") -> Any:
    """One env's raw observation. `space` is None for a part that the env's space does not declare."""
    if isinstance(batch, Mapping):
        items: Any = batch.items()
    elif isinstance(space, Tuple) and isinstance(batch, tuple | list):
        items = enumerate(batch)
    else:
        is_undeclared = space is None and np.shape(batch)[:1] != (n_envs,)
        return batch if is_undeclared else row_of(batch, i, n_envs, name)
    parts = dict(spaces.children(space) or ())
    own = {key: observation_of(part, i, n_envs, parts.get(key), f"{name}[{key!r}]") for key, part in items}
    return own if isinstance(batch, Mapping) else tuple(own.values())


def mask_of(batch: Any, i: int, n_envs: int, space: Space) -> Any:
    """One env's raw mask. A Dict or Tuple action's may be batched part by part."""
    parts = dict(spaces.children(space) or ())
    if isinstance(batch, Mapping):
        keys = (key for key in batch if key not in {f"_{other}" for other in batch})
        return {key: mask_of(batch[key], i, n_envs, parts.get(key, space)) for key in keys}
    if isinstance(batch, tuple) and isinstance(space, Tuple):
        return tuple(mask_of(mask, i, n_envs, parts.get(key, space)) for key, mask in enumerate(batch))
    return None if batch is None else row_of(batch, i, n_envs, "the mask")


class FirstOfVector(gymnasium.Env[Any, Any]):
    """A vector env's first env, as a single env. Any others get the same actions, and are ignored."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, getattr(env, "render_mode", None)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self._mode = autoreset_mode(env)
        self._inner = next(iter(local_envs(env)), None)
        self._next_start: tuple[Any, dict[str, Any]] | None = None
        """What a same-step reset gave, until `reset` asks for it."""
        self._ending_action: Any = None
        """Until a next-step reset has happened."""
        self.tensor_device: torch.device | None = None
        """Where its observations are, if a reset has shown that they are tensors."""
        self._latest: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in masks.NAMES:
            if method := mask_method(self.env, name):
                # After a same-step reset the method speaks of the next episode.
                return lambda: None if self._next_start else self._first_mask(method())
        elif not name.startswith("_") and self._inner is not None:
            return self._inner.get_wrapper_attr(name)
        raise AttributeError(name)

    @property
    def unwrapped(self) -> Any:
        return self if self._inner is None else self._inner.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        start, action, self._next_start, self._ending_action = (
            self._next_start,
            self._ending_action,
            None,
            None,
        )
        goes_on = seed is None and not options
        # Without shared memory, AsyncVectorEnv resets at the next step even if it has just been reset.
        if action is not None and (goes_on or not getattr(self.env.unwrapped, "shared_memory", True)):
            observation, *_, info = step(self.env, action, device=self.tensor_device)
            start = self._first(observation, info)
        if start and goes_on:
            return start
        if seed is not None and self._inner is not None:
            spaces.seed_spaces(self._inner, seed)
        keywords = {"options": options} if options else {}
        observation, info = _reset(self.env, seed=None if is_envpool(self.env) else seed, **keywords)
        self.tensor_device = device_of(observation)
        return self._first(observation, info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        size, before = self.env.num_envs, self._latest
        empty: Any = create_empty_array(self.action_space, size)
        actions = concatenate(
            self.action_space, [as_arrays(action) if self.tensor_device else action] * size, empty
        )
        observation, reward, terminated, truncated, info = step(self.env, actions, device=self.tensor_device)
        if size > 1:
            reward, terminated, truncated = reward[0], terminated[0], truncated[0]
        terminated = values.read_flag(terminated, "terminated")
        truncated = values.read_flag(truncated, "truncated")
        observation, own_info = self._first(observation, info)
        if (terminated or truncated) and self._mode is AutoresetMode.SAME_STEP:
            final, own_info, next_info = split_at_reset(self.env, batched_info(info, size), 0)
            self._next_start = observation, next_info
            if final is None and self.tensor_device:
                # A simulator may keep none, and the one before stands in. Any mask is the next episode's.
                final, own_info = before, {key: own_info[key] for key in own_info if key not in masks.NAMES}
            # After a termination nothing needs a final observation.
            observation = observation if final is None and terminated else final
        elif (terminated or truncated) and self._mode is AutoresetMode.NEXT_STEP:
            self._ending_action = actions
        return observation, values.read_reward(reward), terminated, truncated, own_info

    def render(self) -> Any:
        return as_arrays(self.env.render()[0])

    def close(self) -> None:
        self.env.close()

    def _first(self, observation: Any, info: Any) -> tuple[Any, dict[str, Any]]:
        size = self.env.num_envs
        own_info = info_of(batched_info(info, size), 0, size)
        own = observation_of(observation, 0, size, self.observation_space)
        if self.tensor_device:
            own = self._latest = as_arrays(own)
        return own, own_info

    def _first_mask(self, batch: Any) -> Any:
        return as_arrays(mask_of(batch, 0, self.env.num_envs, self.action_space))


def tensor_env_in(env: Any) -> Any:
    """The vector env in torch that this single env stands for, or None. It must have been reset."""
    layers = (layer for layer in wrapper_chain(env) if isinstance(layer, FirstOfVector))
    return next((layer.env for layer in layers if layer.tensor_device), None)


def name_the_field(error: Exception, env: Any) -> None:
    """Raise a clearer error if `error`, from the step or reset of this vector env, arose in stacking."""
    base, inner = wrapper_chain(env)[-1], local_envs(env)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if frame.f_locals.get("self") is base]
    if not (inner and own) or any(frame.f_locals.get("self") is one for frame in frames for one in inner):
        return
    names = {frame.f_code.co_name for frame in frames[frames.index(own[-1]) :]}
    variables, kind = own[-1].f_locals, type(base).__name__
    if names & {"concatenate", "_concatenate_base", "_save_obs"}:
        given = {variables["env_idx"]: variables["obs"]} if "_save_obs" in names else base._env_obs
        for i, observation in given.items() if isinstance(given, dict) else enumerate(given):
            try:
                values.observation_reader(inner[i].observation_space)(observation)
            except UsageError as reason:
                raise UsageError(f"in env {i} of the {kind}, {reason}") from error
        raise UsageError(
            f"a {kind} needs each observation in the shape and dtype of {inner[0].observation_space} "
            f"({describe(error)})"
        ) from error
    if names <= {"step", "step_wait"} and (i := variables.get("env_idx", variables.get("i"))) is not None:
        raise UsageError(
            f"in env {i} of the {kind}, step must return five values, with the reward, terminated and "
            f"truncated each a plain number, and info a dict ({describe(error)})"
        ) from error
