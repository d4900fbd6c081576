"""Batching the infos of a vector env's sub-envs without loss, and extracting one env's info again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from rlkit.adapters import spaces
from rlkit.adapters.conversion import as_numbers, from_tensor, with_shape
from rlkit.adapters.spaces import Info
from rlkit.adapters.values import copy_info, copy_value, read_info
from rlkit.adapters.wrappers import is_a, wrapper_chain
from rlkit.buffers import Array
from rlkit.errors import UsageError

FINAL_OBSERVATION, FINAL_INFO = "final_obs", "final_info"
FORMER_FINAL_OBSERVATION = "final_observation"
"""The key of the final observation before gymnasium 1.0. Some simulators still use it."""

_InfoDict = dict[Any, object]
"""An `Info` that may be changed."""


class InfoBatcher:
    """Adds one env's info to a batched one, in which `_key` says which envs have `key`.

    It replaces gymnasium's `_add_info`, which takes each array's dtype and shape from the first env,
    and so turns a later 0.5 into 0. Here an array is widened to fit each new value.
    """

    def __init__(self, n_envs: int, finals_as_list: bool = False) -> None:
        self._n_envs, self._finals_as_list = n_envs, finals_as_list
        self.last_infos: list[Info] = [{}] * n_envs
        """Each env's last info. After a same-step reset, it is the first info of the next episode."""

    @classmethod
    def install(cls, env: Any) -> None:
        base = env.unwrapped
        if getattr(type(base), "_add_info", None) is VectorEnv._add_info:
            # NumpyToTorch fails on the array of objects that final observations usually come in.
            base._add_info = cls(
                base.num_envs, any(is_a(each, "NumpyToTorch") for each in wrapper_chain(env))
            )

    def __call__(self, batched: _InfoDict, info: object, i: int) -> _InfoDict:
        self.last_infos[i] = info = info if type(info) is dict else read_info(info)
        return self._add(batched, info, i) if info else batched

    def _add(self, batched: dict[Any, Any], info: Mapping[Any, Any], i: int) -> _InfoDict:
        for key, value in info.items():
            # Final values are copied, because the reset that follows may overwrite them.
            if key == FINAL_INFO:
                value = copy_info(read_info(value))
            elif key == FINAL_OBSERVATION:
                value = copy_value(value)
            if (column := batched.get(key)) is None:
                column = np.full(self._n_envs, None) if key == FINAL_OBSERVATION else self._empty_like(value)
                column = column.tolist() if key == FINAL_OBSERVATION and self._finals_as_list else column
                batched[f"_{key}"] = np.zeros(self._n_envs, bool)
            elif key != FINAL_OBSERVATION and not _can_hold(column, value):
                column = self._widened(column, value)
            if type(column) is dict:
                self._add(column, value, i)
            else:
                column[i] = value
            batched[key], batched[f"_{key}"][i] = column, True
        return batched

    def _empty_like(self, value: object) -> Any:
        if isinstance(value, dict):
            return {}
        if _is_number(value):
            return np.zeros(self._n_envs, type(value))
        if isinstance(value, np.ndarray):
            return np.zeros((self._n_envs, *value.shape), value.dtype)
        return np.full(self._n_envs, None)

    def _widened(self, column: Any, value: object) -> Any:
        """Returns a copy of `column` that can also hold `value`: of a wider numeric dtype, or of objects."""
        wanted = self._empty_like(value)
        are_numbers = all(
            type(array) is np.ndarray and array.dtype.kind in "iuf" for array in (column, wanted)
        )
        if are_numbers and column.shape == wanted.shape:
            return column.astype(np.result_type(column, wanted))
        objects = np.full(self._n_envs, None)
        for i in range(self._n_envs):
            objects[i] = info_of(column, i, self._n_envs) if type(column) is dict else column[i]
        return objects


def _is_number(value: object) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, (np.number, np.bool_))


def _can_hold(column: Any, value: object) -> bool:
    if type(column) is dict:
        return isinstance(value, dict)
    if type(value) is np.ndarray and column.dtype == value.dtype and column.shape[1:] == value.shape:
        return True
    is_same_dtype = _is_number(value) and column.dtype == type(value)
    return bool(column.ndim == 1 and (is_same_dtype or column.dtype == object))


def batched_info(info: object, n_envs: int) -> Info:
    """Returns a vector env's info as one mapping. The raw `info` may also be None, or a list of infos."""
    if not isinstance(info, list | tuple) or len(info) != n_envs:
        return read_info(info)
    batched: _InfoDict = {}
    add = InfoBatcher(n_envs)
    for i, env_info in enumerate(info):
        add(batched, env_info, i)
    return batched


def info_of(info: Mapping[Any, Any], i: int, n_envs: int) -> _InfoDict:
    """Returns env i's part of a batched info."""
    env_info = {}
    for key, value in info.items():
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_marker and (f"_{key}" not in info or info[f"_{key}"][i]):
            env_info[key] = _entry_of(value, i, n_envs)
    return env_info


def _entry_of(value: Any, i: int, n_envs: int) -> object:
    """Returns env i's entry of `value`. A value without one entry per env is shared by all envs."""
    if isinstance(value, Mapping):
        return info_of(value, i, n_envs)
    if _is_batched(value, n_envs):
        return from_tensor(value[i])[()] if isinstance(value, Tensor) else value[i]
    if isinstance(value, tuple) and all(
        isinstance(p, Mapping | tuple) or _is_batched(p, n_envs) for p in value
    ):
        return tuple(_entry_of(part, i, n_envs) for part in value)
    return value[i] if isinstance(value, list | tuple) and len(value) == n_envs else value


def _is_batched(value: object, n_envs: int) -> bool:
    return tuple(getattr(value, "shape", None) or ())[:1] == (n_envs,)


def entries_under(key: str, shape: tuple[int, ...], info: Info, was_reset: Array) -> Array:
    """Returns [N, *shape] numbers, with NaN for envs that lack the key. It raises for any unusual format.

    The envs that `was_reset` [N] in this step have their entries in the final info.
    """
    n_envs, trailing = len(was_reset), (1,) * len(shape)

    def read(infos: Info) -> Array:
        if key not in infos:
            return np.full((n_envs, *shape), np.nan)
        is_present = as_numbers(infos.get(f"_{key}", True), key).reshape(-1, *trailing)
        return np.where(is_present, with_shape(infos[key], key, shape, (n_envs,)), np.nan)

    if not was_reset.any():
        return read(info)
    if not (isinstance(final := info.get(FINAL_INFO), Mapping) and key in final):
        raise UsageError(f"the final info lacks {key!r}")
    return np.where(was_reset.reshape(-1, *trailing), read(final), read(info))


def split_at_reset(env: spaces.VectorEnv, info: Info, i: int) -> tuple[object, _InfoDict, _InfoDict]:
    """Returns env i's final observation (or None), final info and next info, after a same-step reset."""
    env_info = info_of(info, i, env.num_envs)
    final_observation = env_info.pop(FINAL_OBSERVATION, env_info.pop(FORMER_FINAL_OBSERVATION, None))
    final_info = read_info(env_info.pop(FINAL_INFO, None))
    # Keys that did not come from the reset were added by a vector wrapper, and describe the ended episode.
    batcher = getattr(env.unwrapped, "_add_info", None)
    from_reset = batcher.last_infos[i] if isinstance(batcher, InfoBatcher) else ()
    added = {key: value for key, value in env_info.items() if key not in from_reset}
    return final_observation, {**added, **final_info}, env_info
