"""Array types, and functions that work on both numpy arrays and torch tensors.

Both are needed because numpy is several times faster on small arrays, and only tensors can stay on a GPU.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
"""A numpy array of any dtype."""
ArrayOrTensor = Array | Tensor
Values = TypeVar("Values", Array, Tensor)
"""For a function that returns arrays when given arrays, and tensors when given tensors."""


def namespace(values: ArrayOrTensor) -> Any:
    """Returns the module for `values`, numpy or torch. Their common functions have the same names."""
    return torch if isinstance(values, Tensor) else np


def flat(values: Values) -> Values:
    """Reshapes [T, B, ...] to [T * B, ...]."""
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def quickest(tensor: Tensor) -> Any:
    """Returns a numpy view of a CPU tensor. A tensor on any other device is returned unchanged."""
    return tensor.numpy() if tensor.is_cpu else tensor


def widened(values: Values) -> Values:
    """Converts to float64 for accurate long sums, or to float32 on MPS, which has no float64."""
    if isinstance(values, Tensor):
        return values.float() if values.is_mps else values.double()
    return values.astype(np.float64)


def as_float32(values: Values) -> Values:
    return values.float() if isinstance(values, Tensor) else values.astype(np.float32, copy=False)


def running_sums(values: Values, decay: Values, backwards: bool = False) -> Values:
    """Discounted cumulative sums of `values` [T, ...] along time, forwards or backwards, in place.

    `decay` [T - 1, ...] is the discount between adjacent rows. Each pass doubles the number of rows in a sum,
    so there are only log2(T) passes.
    """
    span = 1
    while span < len(values):
        earlier, later = values[:-span], values[span:]
        target, source = (earlier, later) if backwards else (later, earlier)
        target += decay * source
        decay, span = decay[span:] * decay[:-span], 2 * span
    return values


def true_places(flags: Values, count: int) -> Values:
    """Returns the indices where `flags` [N] is true. Knowing their `count` avoids a GPU sync."""
    if isinstance(flags, Tensor):
        return (~flags).to(torch.uint8).argsort(stable=True)[:count]
    return np.flatnonzero(flags)


def placed_like(array: Array, other: Values) -> Values:
    """Returns `array` as a tensor on `other`'s device if `other` is a tensor, and otherwise unchanged."""
    if not isinstance(other, Tensor):
        return array
    array = array.astype(np.float32) if other.is_mps and array.dtype == np.float64 else array
    return torch.from_numpy(array).to(other.device, non_blocking=other.is_cuda)


def to_host(parts: Sequence[object]) -> list[Any]:
    """Converts the tensors in `parts` to numpy arrays. All GPU tensors share one copy, and so one sync."""
    on_gpu = [part.detach() for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    if not on_gpu:
        return [part.numpy(force=True) if isinstance(part, Tensor) else part for part in parts]
    # The widest dtypes come first, so that every tensor is aligned in the joined bytes.
    order = sorted(range(len(on_gpu)), key=lambda i: -on_gpu[i].itemsize)
    joined = torch.cat([_as_bytes(on_gpu[i]) for i in order]).cpu()
    chunks = dict(zip(order, joined.split([on_gpu[i].nbytes for i in order]), strict=True))
    on_cpu = (chunks[i].view(each.dtype).reshape(each.shape) for i, each in enumerate(on_gpu))
    return to_host([next(on_cpu) if isinstance(p, Tensor) and not p.is_cpu else p for p in parts])


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    # `contiguous` is not enough, because it keeps the stride of a tensor with one element or none.
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


class Moments(NamedTuple):
    """The count, mean and variance of a set of samples."""

    n: Any
    mean: Any
    variance: Any

    @classmethod
    def of(cls, rows: Values) -> "Moments":
        """Computes the moments along the first axis, in float64 (float32 on MPS)."""
        mean = (rows := widened(rows)).sum(0) / len(rows)
        rows = rows - mean
        return cls(len(rows), mean, (rows * rows).sum(0) / len(rows))

    @classmethod
    def joined(cls, parts: Iterable["Moments"]) -> "Moments":
        if len(parts := list(parts)) == 1:
            return parts[0]
        n = sum(part.n for part in parts)
        mean = sum(part.n * part.mean for part in parts) / n
        return cls(n, mean, sum(part.n * (part.variance + (part.mean - mean) ** 2) for part in parts) / n)
