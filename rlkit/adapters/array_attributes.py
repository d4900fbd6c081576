"""Converts what `set_attr` gives into the form of a vector env's array or tensor."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array

# Marks a tensor that was made here. The env's first one may be a constant that other envs share.
_IS_OWN_COPY = "is_own_copy"


def array_like(current: Array | Tensor, value: Any, per_env: bool, has_entries: bool) -> Array | Tensor:
    """Returns `value` on the device of `current`, and in its dtype unless that would change whole numbers.

    A single number fills `current`, and so does one env's entry if `current` `has_entries` for the envs.
    With `per_env`, `value` lists those entries. Any other value keeps its own shape.
    """
    array = np.array([_on_host(each) for each in value]) if per_env else np.array(_on_host(value))
    shape = tuple(current.shape)
    if per_env:
        array = array.reshape(*array.shape, *[1] * (len(shape) - array.ndim))
    if per_env or not array.ndim or (has_entries and array.shape == shape[1:]):
        with suppress(ValueError):
            array = np.broadcast_to(array, shape).copy()
    if not isinstance(current, Tensor):
        return array.astype(current.dtype) if _fits(array, current.dtype) else array
    if _fits(array, np.asarray(_on_host(torch.zeros(0, dtype=current.dtype))).dtype):
        dtype = current.dtype
    else:
        dtype = torch.float32 if array.dtype.kind == "f" else torch.from_numpy(array).dtype
    tensor = torch.from_numpy(array).to(dtype).to(current.device)
    if getattr(current, _IS_OWN_COPY, False) and (tensor.shape, dtype) == (current.shape, current.dtype):
        return current.copy_(tensor)  # in place, so that a captured step need not be captured again
    setattr(tensor, _IS_OWN_COPY, True)
    return tensor


def _on_host(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _fits(array: Array, dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "f":
        return array.dtype.kind in "biuf"
    return dtype.kind in "biu" and array.dtype.kind in "biu" and bool((array.astype(dtype) == array).all())
