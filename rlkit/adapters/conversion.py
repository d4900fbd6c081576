"""Converts numbers in any container to numpy arrays or tensors, with errors that name the field."""

import math
from collections.abc import Callable, Mapping, Sequence, ValuesView
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array, to_device
from rlkit.errors import UsageError

Shape = tuple[int, ...]
_Leaf = TypeVar("_Leaf")

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def as_numbers(value: object, name: str, may_be_ragged: bool = False) -> Array:
    """Returns a bool, integer or float array. `may_be_ragged` flattens a list such as `[x, velocity]`."""
    if isinstance(value, torch.Tensor):
        value = from_tensor(value)
    # numpy refuses ragged lists, and lists of some tensors.
    with suppress(TypeError, ValueError, RuntimeError):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    if isinstance(value, Real | Decimal):
        try:
            return np.array(float(value))
        except (OverflowError, ValueError):
            return np.array(math.nan)
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 0:
        return as_numbers(value.item(), name, may_be_ragged)
    if (entries := entries_of(value)) is None:
        raise UsageError(f"{name} must be numbers, not {value!r:.200}")
    parts = [as_numbers(entry, name, may_be_ragged) for entry in entries]
    for candidates in (parts, [part.squeeze() for part in parts]):
        if len({part.shape for part in candidates}) < 2:
            return np.array(candidates)
    if not may_be_ragged:
        raise UsageError(f"{name} has entries of different shapes: {[part.shape for part in parts]!r:.200}")
    return np.concatenate([part.ravel() for part in parts])


def with_shape(value: object, name: str, shape: Shape, batch: Shape = ()) -> Array:
    """Returns `value` as an array of shape `batch + shape`.

    Axes of size 1 may be added or dropped, and either the value or `shape` may be flat, in row-major order.
    Any other layout of the right size is refused, because it could be transposed.
    """
    array, wanted = as_numbers(value, name, not batch and _is_flat(shape)), batch + shape
    if array.shape == wanted:
        return array
    has_right_size = array.shape[: len(batch)] == batch and array.size == math.prod(wanted)
    is_row_major = has_right_size and (_is_flat(shape) or _is_flat(array.shape[len(batch) :]))
    if not is_row_major and _squeezed(array.shape) != _squeezed(wanted):
        needs = "its space declares" if shape else "needs shape"
        raise UsageError(f"{name} has shape {array.shape}, but {needs} {wanted}")
    return array.reshape(wanted)


def entries_of(value: Any) -> list[object] | None:
    """Returns the entries of a sequence, a dict's values or an object array, and None for anything else."""
    if isinstance(value, np.ndarray):
        return list(value) if value.dtype == object and value.ndim else None
    is_ordered = isinstance(value, Sequence | ValuesView) and not isinstance(value, str | bytes)
    return list(value) if is_ordered else None


def from_tensor(tensor: torch.Tensor) -> Array:
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    return tensor.to_dense().numpy(force=True)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _is_flat(shape: Shape) -> bool:
    return len(_squeezed(shape)) < 2


def device_of(observation: Any) -> torch.device | None:
    """Returns the device of the observation's first tensor, or None if it has no tensors."""
    if isinstance(observation, Tensor):
        return observation.device
    parts = observation.values() if isinstance(observation, Mapping) else observation
    is_nested = isinstance(observation, Mapping | tuple)
    return next(filter(None, map(device_of, parts)), None) if is_nested else None


def as_tensors(actions: object, device: torch.device) -> object:
    """Converts the arrays in nested dicts and tuples to tensors on `device`."""
    return _map_nested(lambda array: to_device(array, device), actions, np.ndarray)


def as_arrays(value: object) -> Any:
    """Copies the tensors in nested dicts and tuples to arrays, because a simulator overwrites its tensors."""
    return _map_nested(lambda tensor: from_tensor(tensor.to("cpu", copy=True)), value, Tensor)


def _map_nested(function: Callable[[_Leaf], object], value: object, kind: type[_Leaf]) -> object:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map_nested(function, part, kind) for key, part in value.items()}
    return tuple(_map_nested(function, part, kind) for part in value) if type(value) is tuple else value
