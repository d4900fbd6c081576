"""Helpers that hide the differences between vector envs: gymnasium's, ALE, envpool and torch simulators."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sized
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
from rlkit.adapters.spaces import Info, Space, VectorEnv
from rlkit.adapters.vector_info import batched_info, info_of, split_at_reset
from rlkit.adapters.wrappers import OwnRewards, is_a, local_envs, wrapper_chain
from rlkit.buffers import Array
from rlkit.errors import UsageError, describe


def is_envpool(env: VectorEnv) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env.unwrapped).__mro__)


def steps_all_at_once(env: Any) -> bool:
    """False if ALE or envpool is in asynchronous mode, where a step returns only the first envs to finish."""
    settings = env.unwrapped.config if is_envpool(env) else vars(env.unwrapped)
    return bool(settings.get("batch_size", env.num_envs) == env.num_envs)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because some envs write their mode into metadata that their class shares.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
    return AutoresetMode(mode)


def reset_with_seeds(env: VectorEnv, seed: int, columns: range) -> tuple[Any, Info]:
    """Reset with one seed per column if the env allows it, because a single seed would become seed + i."""
    takes_a_list = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv | FromVecEnv)
    is_ale = hasattr(env.unwrapped, "ale")
    seeded = columns if takes_a_list or is_ale or local_envs(env) else columns[:1]
    seeds = [seeding.env_seed(seed, column) for column in seeded]
    reset_seed: int | list[int] | Array | None
    if is_envpool(env):
        reset_seed = None  # envpool is seeded at construction
    elif takes_a_list:
        reset_seed = seeds
    else:
        reset_seed = np.array(seeds) if is_ale else seeds[0]
    for inner, env_seed in zip(local_envs(env), seeds, strict=False):
        spaces.seed_spaces(inner, env_seed)
    observation, info = _reset(env, seed=reset_seed)
    return observation, batched_info(info, env.num_envs)


def _reset(env: VectorEnv, **keywords: Any) -> tuple[object, object]:
    try:
        return env.reset(**keywords)
    except Exception as error:
        name_the_field(error, env)
        raise


def step(
    env: VectorEnv, actions: object, own_rewards: OwnRewards | None = None, device: torch.device | None = None
) -> tuple[object, Any, Any, Any, Any]:
    """Step a vector env. With a `device`, the actions are first converted to tensors on that device."""
    actions = actions if device is None else as_tensors(actions, device)
    try:
        result = env.step(actions) if own_rewards is None else own_rewards.step(actions)
    except Exception as error:
        name_the_field(error, env)
        raise
    return values.five_values(result)


def mask_method(env: VectorEnv, name: str) -> Callable[[], Any] | None:
    """Returns a function that fetches all masks from the vector env, a wrapper or the sub-envs, or None."""
    chain = [layer for layer in wrapper_chain(env) if hasattr(layer, "num_envs")]
    for layer in chain:
        if hasattr(layer, name):
            return masks.mask_method(partial(getattr, layer, name), name)
    base = chain[-1]
    if inner := local_envs(env):
        methods = [method for sub_env in inner if (method := masks.env_mask_method(sub_env, name))]
        return (lambda: [method() for method in methods]) if methods else None
    if isinstance(base, AsyncVectorEnv) and base.call("has_wrapper_attr", name)[0]:
        # `call` also fetches a plain attribute, which may be a setting rather than a mask.
        is_mask = name == masks.METHOD or masks.mask_method(lambda: base.call(name)[0], name)
        return (lambda: list(base.call(name))) if is_mask else None
    if is_a(base, "VecEnv") and base.has_attr(name):
        # Fetching a method pickles its env, so skip the fetch when the name is known to be a method's.
        attribute = (lambda: None) if name == masks.METHOD else base.get_attr(name, 0)[0]
        if masks.mask_method(lambda: attribute, name):
            return lambda: list(base.env_method(name) if callable(attribute) else base.get_attr(name))
    return None


def entry_of(batch: Any, i: int, n_envs: int, name: str) -> object:
    """Returns env i's entry of a batched value. With only one env, the value may be unbatched."""
    has_length = isinstance(batch, Sized) and getattr(batch, "ndim", 1) > 0
    if has_length and len(batch) == n_envs and hasattr(batch, "__getitem__"):
        return batch[i]
    if n_envs > 1:
        raise UsageError(f"{name} needs an entry for each of the {n_envs} envs, but is {batch!r:.200}")
    return batch


def observation_of(batch: Any, i: int, n_envs: int, space: Any, name: str = "observation") -> object:
    """Returns env i's raw observation. `space` is None for a part that the env's space does not declare."""
    if isinstance(batch, Mapping):
        items: Iterable[tuple[str | int, object]] = batch.items()
    elif isinstance(space, Tuple) and isinstance(batch, tuple | list):
        items = enumerate(batch)
    else:
        is_undeclared = space is None and np.shape(batch)[:1] != (n_envs,)
        return batch if is_undeclared else entry_of(batch, i, n_envs, name)
    parts = dict(spaces.children(space) or ())
    obs = {key: observation_of(part, i, n_envs, parts.get(key), f"{name}[{key!r}]") for key, part in items}
    return obs if isinstance(batch, Mapping) else tuple(obs.values())


def mask_of(batch: object, i: int, n_envs: int, space: Space) -> object:
    """Returns env i's raw mask. For a Dict or Tuple action space, each part may be batched separately."""
    parts = dict(spaces.children(space) or ())
    if isinstance(batch, Mapping):
        keys = (key for key in batch if key not in {f"_{other}" for other in batch})
        return {key: mask_of(batch[key], i, n_envs, parts.get(key, space)) for key in keys}
    if isinstance(batch, tuple) and isinstance(space, Tuple):
        return tuple(mask_of(mask, i, n_envs, parts.get(key, space)) for key, mask in enumerate(batch))
    return None if batch is None else entry_of(batch, i, n_envs, "the mask")


class FirstOfVector(gymnasium.Env[object, object]):
    """Presents a vector env's first env as a single env. The others get the same actions and are ignored."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, getattr(env, "render_mode", None)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self._mode = autoreset_mode(env)
        self._inner = next(iter(local_envs(env)), None)
        self._next_start: tuple[object, dict[str, object]] | None = None
        """The observation and info from a same-step reset, kept until `reset` is called."""
        self._ending_action: object = None
        """The actions that ended the episode, kept for the extra step that triggers a next-step reset."""
        self.tensor_device: torch.device | None = None
        """The device of the observations, once a reset has shown that they are tensors."""
        self._last_observation: object = None

    def __getattr__(self, name: str) -> Any:
        if name in masks.NAMES:
            if method := mask_method(self.env, name):
                # After a same-step reset the method returns the next episode's mask.
                return lambda: None if self._next_start else self._first_mask(method())
        elif not name.startswith("_") and self._inner is not None:
            return self._inner.get_wrapper_attr(name)
        raise AttributeError(name)

    @property
    def unwrapped(self) -> Any:
        return self if self._inner is None else self._inner.unwrapped

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[object, dict[str, object]]:
        start, action, self._next_start, self._ending_action = (
            self._next_start,
            self._ending_action,
            None,
            None,
        )
        is_plain_reset = seed is None and not options
        # Without shared memory, AsyncVectorEnv resets at the next step even if it has just been reset.
        if action is not None and (is_plain_reset or not getattr(self.env.unwrapped, "shared_memory", True)):
            observation, *_, info = step(self.env, action, device=self.tensor_device)
            start = self.first_of(observation, info)
        if start and is_plain_reset:
            return start
        if seed is not None and self._inner is not None:
            spaces.seed_spaces(self._inner, seed)
        keywords = {"options": options} if options else {}
        observation, info = _reset(self.env, seed=None if is_envpool(self.env) else seed, **keywords)
        self.tensor_device = device_of(observation)
        return self.first_of(observation, info)

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
        size, previous = self.env.num_envs, self._last_observation
        observation, reward, terminated, truncated, info = self.step_all(action)
        if size > 1:
            reward, terminated, truncated = reward[0], terminated[0], truncated[0]
        terminated = values.read_flag(terminated, "terminated")
        truncated = values.read_flag(truncated, "truncated")
        observation, env_info = self.first_of(observation, info)
        if (terminated or truncated) and self._mode is AutoresetMode.SAME_STEP:
            final, env_info, next_info = split_at_reset(self.env, batched_info(info, size), 0)
            self._next_start = observation, next_info
            if final is None and self.tensor_device:
                # A simulator may keep no final observation, so the previous observation is used.
                # Any mask in the info belongs to the next episode.
                final, env_info = previous, {key: env_info[key] for key in env_info if key not in masks.NAMES}
            # After a termination nothing needs a final observation.
            observation = observation if final is None and terminated else final
        elif (terminated or truncated) and self._mode is AutoresetMode.NEXT_STEP:
            self._ending_action = self._repeated(action)
        return observation, values.read_reward(reward), terminated, truncated, env_info

    def step_all(self, action: object) -> tuple[object, Any, Any, Any, Any]:
        """Returns the vector env's own results."""
        return step(self.env, self._repeated(action), device=self.tensor_device)

    def _repeated(self, action: object) -> object:
        size = self.env.num_envs
        empty: Any = create_empty_array(self.action_space, size)
        return concatenate(
            self.action_space, [as_arrays(action) if self.tensor_device else action] * size, empty
        )

    def render(self) -> Any:
        return as_arrays(self.env.render()[0])

    def close(self) -> None:
        self.env.close()

    def first_of(self, observation: object, info: object) -> tuple[object, dict[str, object]]:
        size = self.env.num_envs
        env_info = info_of(batched_info(info, size), 0, size)
        env_observation = observation_of(observation, 0, size, self.observation_space)
        if self.tensor_device:
            env_observation = self._last_observation = as_arrays(env_observation)
        return env_observation, env_info

    def _first_mask(self, batch: object) -> object:
        return as_arrays(mask_of(batch, 0, self.env.num_envs, self.action_space))


def tensor_env_in(env: object) -> VectorEnv | None:
    """Returns the torch vector env that this single env wraps, or None. `env` must have been reset."""
    layers = (layer for layer in wrapper_chain(env) if isinstance(layer, FirstOfVector))
    return next((layer.env for layer in layers if layer.tensor_device), None)


def name_the_field(error: Exception, env: VectorEnv) -> None:
    """Raise a clearer error if `error` arose while the vector env was stacking its sub-envs' results."""
    base, inner = wrapper_chain(env)[-1], local_envs(env)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_base = [frame for frame in frames if frame.f_locals.get("self") is base]
    if not (inner and in_base) or any(frame.f_locals.get("self") is one for frame in frames for one in inner):
        return
    names = {frame.f_code.co_name for frame in frames[frames.index(in_base[-1]) :]}
    variables, kind = in_base[-1].f_locals, type(base).__name__
    if names & {"concatenate", "_concatenate_base", "_save_obs"}:
        by_env = {variables["env_idx"]: variables["obs"]} if "_save_obs" in names else base._env_obs
        for i, observation in by_env.items() if isinstance(by_env, dict) else enumerate(by_env):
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
