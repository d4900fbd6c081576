"""A vector env's info: putting its envs' infos together without loss, and taking one out again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from rlkit.adapters.conversion import from_tensor
from rlkit.adapters.values import copy_info, copy_value, read_info
from rlkit.adapters.wrappers import is_a, wrapper_chain

FINAL_OBSERVATION, FINAL_INFO = "final_obs", "final_info"
FORMER_FINAL_OBSERVATION = "final_observation"
"""Its name before gymnasium 1.0, which some simulators keep."""


class InfoBatcher:
    """Adds one env's info to a batched one, in which `_key` says which envs have `key`.

    It stands in for gymnasium's `_add_info`, which takes each array's dtype and shape from the first env,
    and so turns a later 0.5 into 0. Here an array is widened to hold what it is given.
    """

    def __init__(self, n_envs: int, lists_finals: bool = False) -> None:
        self._n_envs, self._lists_finals = n_envs, lists_finals
        self.latest: list[Mapping[Any, Any]] = [{}] * n_envs
        """Each env's last info. After a same-step reset that is the next episode's."""

    @classmethod
    def install(cls, env: Any) -> None:
        base = env.unwrapped
        if getattr(type(base), "_add_info", None) is VectorEnv._add_info:
            # NumpyToTorch fails on the array of objects that final observations usually come in.
            base._add_info = cls(
                base.num_envs, any(is_a(each, "NumpyToTorch") for each in wrapper_chain(env))
            )

    def __call__(self, batched: dict[Any, Any], info: Any, i: int) -> dict[Any, Any]:
        self.latest[i] = info = info if type(info) is dict else read_info(info)
        return self._add(batched, info, i) if info else batched

    def _add(self, batched: dict[Any, Any], info: Mapping[Any, Any], i: int) -> dict[Any, Any]:
        for key, value in info.items():
            # EnvPool, because the reset that comes next may write over them.
            if key == FINAL_INFO:
                value = copy_info(read_info(value))
            elif key == FINAL_OBSERVATION:
                value = copy_value(value)
            if (held := batched.get(key)) is None:
                held = np.full(self._n_envs, None) if key == FINAL_OBSERVATION else self._empty_like(value)
                held = held.tolist() if key == FINAL_OBSERVATION and self._lists_finals else held
                batched[f"_{key}"] = np.zeros(self._n_envs, bool)
            elif key != FINAL_OBSERVATION and not _can_hold(held, value):
                held = self._widened(held, value)
            if type(held) is dict:
                self._add(held, value, i)
            else:
                held[i] = value
            batched[key], batched[f"_{key}"][i] = held, True
        return batched

    def _empty_like(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {}
        if _is_number(value):
            return np.zeros(self._n_envs, type(value))
        if isinstance(value, np.ndarray):
            return np.zeros((self._n_envs, *value.shape), value.dtype)
        return np.full(self._n_envs, None)

    def _widened(self, held: Any, value: Any) -> Any:
        wanted = self._empty_like(value)
        are_numbers = all(type(array) is np.ndarray and array.dtype.kind in "iuf" for array in (held, wanted))
        if are_numbers and held.shape == wanted.shape:
            return held.astype(np.result_type(held, wanted))
        objects = np.full(self._n_envs, None)
        for i in range(self._n_envs):
            objects[i] = info_of(held, i, self._n_envs) if type(held) is dict else held[i]
        return objects


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, (np.number, np.bool_))


def _can_hold(held: Any, value: Any) -> bool:
    if type(held) is dict:
        return isinstance(value, dict)
    if type(value) is np.ndarray and held.dtype == value.dtype and held.shape[1:] == value.shape:
        return True
    is_its_number = _is_number(value) and held.dtype == type(value)
    return bool(held.ndim == 1 and (is_its_number or held.dtype == object))


def batched_info(info: Any, n_envs: int) -> Mapping[Any, Any]:
    """What a vector env gave as its info, which may be None, or a list with each env's."""
    if not isinstance(info, list | tuple) or len(info) != n_envs:
        return read_info(info)
    batched: dict[Any, Any] = {}
    add = InfoBatcher(n_envs)
    for i, own in enumerate(info):
        add(batched, own, i)
    return batched


def info_of(info: Mapping[Any, Any], i: int, n_envs: int) -> dict[Any, Any]:
    """One env's part of a batched info."""
    own = {}
    for key, value in info.items():
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_marker and (f"_{key}" not in info or info[f"_{key}"][i]):
            own[key] = _entry_of(value, i, n_envs)
    return own


def _entry_of(value: Any, i: int, n_envs: int) -> Any:
    """A value without an entry for each env is that of them all."""
    if isinstance(value, Mapping):
        return info_of(value, i, n_envs)
    if _has_rows(value, n_envs):
        return from_tensor(value[i])[()] if isinstance(value, Tensor) else value[i]
    if isinstance(value, tuple) and all(
        isinstance(p, Mapping | tuple) or _has_rows(p, n_envs) for p in value
    ):
        return tuple(_entry_of(part, i, n_envs) for part in value)
    return value[i] if isinstance(value, list | tuple) and len(value) == n_envs else value


def _has_rows(value: Any, n_envs: int) -> bool:
    return tuple(getattr(value, "shape", None) or ())[:1] == (n_envs,)


def split_at_reset(env: Any, info: Mapping[Any, Any], i: int) -> tuple[Any, dict[Any, Any], dict[Any, Any]]:
    """For env i, just reset on the same step: its final observation or None, final info, and next info."""
    own = info_of(info, i, env.num_envs)
    final_observation = own.pop(FINAL_OBSERVATION, own.pop(FORMER_FINAL_OBSERVATION, None))
    final_info = read_info(own.pop(FINAL_INFO, None))
    # What the reset did not give, a vector wrapper has added about the episode that ended.
    batcher = getattr(env.unwrapped, "_add_info", None)
    from_reset = batcher.latest[i] if isinstance(batcher, InfoBatcher) else ()
    added = {key: value for key, value in own.items() if key not in from_reset}
    return final_observation, {**added, **final_info}, own
