"""From numbers in any container to a numpy array, or to an error that names the field; and to tensors."""

import math
from collections.abc import Mapping, Sequence, ValuesView
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array, to_device
from rlkit.errors import UsageError

Shape = tuple[int, ...]

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def as_numbers(value: Any, name: str, may_be_ragged: bool = False) -> Array:
    """An array of bools, integers or floats. A ragged list, such as `[x, velocity]`, becomes a flat one."""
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
    for alike in (parts, [part.squeeze() for part in parts]):
        if len({part.shape for part in alike}) < 2:
            return np.array(alike)
    if not may_be_ragged:
        raise UsageError(f"{name} has entries of different shapes: {[part.shape for part in parts]!r:.200}")
    return np.concatenate([part.ravel() for part in parts])


def with_shape(value: Any, name: str, shape: Shape, batch: Shape = ()) -> Array:
    """As an array of shape `batch + shape`.

    Axes of size 1 may come and go, and either side may be flat, in row order. Any other layout with the
    right count could be a transposed one, so it is refused.
    """
    array, wanted = as_numbers(value, name, not batch and _is_flat(shape)), batch + shape
    if array.shape == wanted:
        return array
    has_count = array.shape[: len(batch)] == batch and array.size == math.prod(wanted)
    is_in_row_order = has_count and (_is_flat(shape) or _is_flat(array.shape[len(batch) :]))
    if not is_in_row_order and _squeezed(array.shape) != _squeezed(wanted):
        needs = "its space declares" if shape else "needs shape"
        raise UsageError(f"{name} has shape {array.shape}, but {needs} {wanted}")
    return array.reshape(wanted)


def entries_of(value: Any) -> list[Any] | None:
    """Of a container with an order, in which numpy finds no plain numbers. None for anything else."""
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
    """That of its first tensor, or None if it has none."""
    if isinstance(observation, Tensor):
        return observation.device
    parts = observation.values() if isinstance(observation, Mapping) else observation
    is_nested = isinstance(observation, Mapping | tuple)
    return next(filter(None, map(device_of, parts)), None) if is_nested else None


def as_tensors(actions: Any, device: torch.device) -> Any:
    """Arrays, in any dicts and tuples."""
    return _mapped(lambda array: to_device(array, device), actions, np.ndarray)


def as_arrays(value: Any) -> Any:
    """Tensors, in any dicts and tuples. They are copied, since a simulator writes over its own."""
    return _mapped(lambda tensor: from_tensor(tensor.to("cpu", copy=True)), value, Tensor)


def _mapped(function: Any, value: Any, kind: type) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _mapped(function, part, kind) for key, part in value.items()}
    return tuple(_mapped(function, part, kind) for part in value) if type(value) is tuple else value
