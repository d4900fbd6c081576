"""Checks what an env returns, and converts stored actions to the form that the env expects.

These functions run at every step, so each has a fast path for a value that is already in the right form.
"""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlkit.adapters import padding, spaces
from rlkit.adapters.conversion import as_numbers, from_tensor, with_shape
from rlkit.adapters.padded_spaces import PaddedGraph, PaddedSet
from rlkit.adapters.spaces import Info, Space
from rlkit.buffers import Array, leaves
from rlkit.errors import UsageError

FLOAT32_MAX = float(np.finfo(np.float32).max)
# Up to this many values, Python checks them faster than a call to numpy would.
_MAX_SHORT_LENGTH = 48
_PLAIN_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})


def observation_reader(
    space: Space, path: str = "observation", batch: tuple[int, ...] = ()
) -> Callable[[object], Any]:
    """Returns a function that checks a raw observation (or a `batch`) and converts it for a buffer."""
    if isinstance(space, PaddedGraph):
        return padding.graph_reader(space, path, batch, _leaf_reader)
    if isinstance(space, PaddedSet):
        return padding.set_reader(space, path, batch, _leaf_reader)
    parts = spaces.children(space)
    if parts is None:
        return _leaf_reader(space, path, batch)
    readers = [(key, observation_reader(part, f"{path}[{key!r}]", batch)) for key, part in parts]

    def read(value: object) -> dict[str, object]:
        return {str(key): read_part(_field(value, key, path)) for key, read_part in readers}

    return read


def _field(value: Any, key: str | int, path: str) -> object:
    try:
        return value[key]
    except (LookupError, TypeError):
        # A spec's keys are always strings, but the env's keys may not be.
        for env_key in value if isinstance(value, dict) else ():
            if str(env_key) == key:
                return value[env_key]
        raise UsageError(f"{path} has no part {key!r}, which its space declares: {value!r:.200}") from None


def _leaf_reader(space: Space, path: str, batch: tuple[int, ...]) -> Callable[[Any], object]:
    shape, dtype = batch + (space.shape or ()), np.dtype(space.dtype)
    choices = spaces.choices(space)

    def convert(value: object) -> Array:
        array = with_shape(value, path, space.shape or (), batch)
        if array.dtype.kind == "f" and not (np.abs(array) <= np.float32(FLOAT32_MAX)).all():
            raise UsageError(f"{path} holds NaN, infinity or a value too large for float32: {array!r:.200}")
        if choices and ((array < choices[1]) | (array >= choices[1] + choices[0])).any():
            raise UsageError(f"{path} is {value!r:.200}, which is outside {space}")
        converted = array.astype(dtype, copy=False)
        if dtype.kind != "f" and converted is not array and (converted != array).any():
            raise UsageError(f"{path} holds values that its space's {dtype} cannot: {array!r:.200}")
        return converted

    if isinstance(space, Discrete) and not batch:
        values = range(int(space.start), int(space.start) + int(space.n))
        return lambda value: (
            value if type(value) in (int, np.int64) and int(value) in values else convert(value)
        )
    if choices:
        return convert
    is_float, is_short = dtype.kind == "f", len(shape) == 1 and shape[0] <= _MAX_SHORT_LENGTH

    def read_box(value: Any) -> object:
        fits = type(value) is np.ndarray and value.shape == shape and value.dtype == dtype
        if fits and (not is_float or (is_short and math.hypot(*value.tolist()) < FLOAT32_MAX)):
            return value
        return convert(value)

    return read_box


def five_values(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    try:
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        raise UsageError(
            f"step must return observation, reward, terminated, truncated and info, not {result!r:.200}"
        ) from None
    return observation, reward, terminated, truncated, info


def read_step(result: object) -> tuple[object, float, bool, bool, Info]:
    """Unpacks the result of a single env's `step`, and checks everything except the observation."""
    observation, reward, terminated, truncated, info = five_values(result)
    flags = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
    return observation, read_reward(reward), *flags, read_info(info)


def read_reset(result: Any) -> tuple[object, Info]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping | None)):
        raise UsageError(f"reset must return an observation and an info dict, not {result!r:.200}")
    return result[0], read_info(result[1])


def read_reward(reward: Any) -> float:
    """Accepts a single finite number in any form, such as a numpy scalar, a one-element list or a tensor."""
    try:
        value = float(reward) if type(reward) in _PLAIN_NUMBERS else _one_number(reward)
    except OverflowError:
        value = math.inf
    if value is None:
        raise UsageError(f"the reward must be one number, not {reward!r:.200}")
    if not abs(value) <= FLOAT32_MAX:
        raise UsageError(f"the reward is {value}, but must be finite (in float32)")
    return value


def read_flag(flag: object, name: str) -> bool:
    """None counts as false, because a function such as `is_done` may end without a return statement."""
    if type(flag) is bool or type(flag) is np.bool_ or flag is None:
        return bool(flag)
    number = _one_number(flag)
    if number is None or not number.is_integer():
        raise UsageError(f"{name} must be one truth value, not {flag!r:.200}")
    return bool(number)


def read_flags(flags: object, name: str, n_envs: int) -> Array:
    """Returns a vector env's flags as bools of shape [n_envs]."""
    if type(flags) is np.ndarray and flags.dtype == bool and flags.shape == (n_envs,):
        return flags
    numbers = with_shape(flags, name, (), (n_envs,))
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers) & (numbers == numbers.round())).all():
        raise UsageError(f"{name} must be truth values, not {flags!r:.200}")
    return numbers.astype(bool)


def read_duration(info: Mapping[str, Any], key: str) -> float:
    """Returns how long a step took. Gamma is the discount per unit of this duration."""
    raw = info.get(key)
    duration = raw if type(raw) in _PLAIN_NUMBERS else _one_number(raw)
    if duration is None or not 0 <= duration <= FLOAT32_MAX:
        raise UsageError(f"info[{key!r}] is {raw!r:.200}, but each step's must be a number of at least 0")
    return float(duration)


def info_shape(info: Info, key: str) -> tuple[int, ...]:
    """Returns the shape that a reset's info shows for `key`. Without an array there, it is one number."""
    shape = () if info.get(key) is None else as_numbers(info[key], f"info[{key!r}]").shape
    return () if math.prod(shape) == 1 else shape


def read_step_info(info: Info, key: str, shape: tuple[int, ...]) -> float | Array:
    """Returns NaN for a step whose info lacks the key."""
    value = info.get(key)
    if type(value) in _PLAIN_NUMBERS and not shape:
        return value  # type: ignore[return-value]
    if value is None:
        return math.nan
    try:
        return with_shape(value, "it", shape)
    except UsageError:
        wanted = f"numbers of shape {shape}, as at the reset" if shape else "one number"
        fix = "" if shape else ". To keep an array, give one of the same shape in the reset's info too"
        raise UsageError(f"info[{key!r}] is {value!r:.200}, but step_info_keys needs {wanted}{fix}") from None


def _one_number(value: object) -> float | None:
    if type(value) is np.ndarray and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    with suppress(UsageError):
        return float(with_shape(value, "it", ()))
    return None


def read_info(info: object) -> Info:
    if type(info) is dict or isinstance(info, Mapping):
        return info
    if info is None:
        return {}
    raise UsageError(f"info must be a dict or None, not {info!r:.200}")


def copy_info(info: Info) -> dict[Any, Any]:
    """Returns a copy that the env cannot change later and that can be sent to another process."""
    return {key: copy_value(value) for key, value in info.items()}


def copy_value(value: object) -> object:
    if value is None or isinstance(value, str | int | float | np.number):
        return value
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if isinstance(value, Tensor):
        return from_tensor(value).copy()[()]
    if type(value) is dict:
        return copy_info(value)
    try:
        return cloudpickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)


def stored_action(space: Space) -> Any:
    """Returns one action of zeros, with the shapes and dtypes that a buffer stores."""
    parts = spaces.leaf_spaces(space)
    return spaces.nest(
        space, (np.zeros(p.shape or (), np.float32 if isinstance(p, Box) else np.int64) for p in parts)
    )


def actions_for_env(space: Space) -> Callable[[Any], Any]:
    """Returns a function that converts N stored actions to `space`, as copies that envs may keep or edit."""
    if spaces.children(space) is not None:
        for_leaves = [actions_for_env(leaf) for leaf in spaces.leaf_spaces(space)]
        return lambda actions: spaces.nest(space, map(operator.call, for_leaves, leaves(actions)))
    dtype = np.dtype(space.dtype)
    if not isinstance(space, Box):
        return lambda actions: actions.astype(dtype)

    def clip(actions: Array) -> Array:
        rounded = actions if dtype.kind == "f" else np.rint(actions)
        clipped: Array = np.minimum(np.maximum(rounded, space.low), space.high)
        return clipped.astype(dtype)

    return clip


def one_by_one(actions: Any, space: Space) -> list[Any]:
    """Splits a batch from `actions_for_env` into a list of N actions."""
    if not isinstance(actions, np.ndarray):
        parts = {key: one_by_one(actions[key], part) for key, part in spaces.children(space) or ()}
        per_env = zip(*parts.values(), strict=True)
        return [dict(zip(parts, one, strict=True)) if isinstance(actions, dict) else one for one in per_env]
    # The members of a Box of shape () are arrays, but iterating would yield scalars.
    if actions.ndim == 1 and isinstance(space, Box):
        return [np.array(action) for action in actions]
    return [*actions.flat] if actions.ndim == 1 else list(actions)
