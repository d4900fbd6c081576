"""For code that is written once, and runs on numpy arrays and on tensors alike.

numpy is several times quicker on small arrays, and only tensors can stay on a GPU.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
"""Of any dtype."""
ArrayOrTensor = Array | Tensor
Values = TypeVar("Values", Array, Tensor)
"""For a function that gives arrays for arrays, and tensors for tensors."""


def namespace(values: ArrayOrTensor) -> Any:
    """numpy or torch, whose common functions have the same names."""
    return torch if isinstance(values, Tensor) else np


def flat(values: Values) -> Values:
    """[T, B, ...] as [T * B, ...]."""
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def quickest(tensor: Tensor) -> Any:
    """The same memory, as an array if it is on the CPU."""
    return tensor.numpy() if tensor.is_cpu else tensor


def widened(values: Values) -> Values:
    """As floats to take long sums in: float64, except on MPS, which has none."""
    if isinstance(values, Tensor):
        return values.float() if values.is_mps else values.double()
    return values.astype(np.float64)


def as_float32(values: Values) -> Values:
    return values.float() if isinstance(values, Tensor) else values.astype(np.float32, copy=False)


def running_sums(values: Values, decay: Values, backwards: bool = False) -> Values:
    """Adds to each row of `values` [T, ...] the sum in the row before it, or after it, in place.

    `decay` [T - 1, ...] is the factor between each two rows. Each round doubles how far a row has looked,
    so there are only log2(T) of them.
    """
    reach = 1
    while reach < len(values):
        earlier, later = values[:-reach], values[reach:]
        target, source = (earlier, later) if backwards else (later, earlier)
        target += decay * source
        decay, reach = decay[reach:] * decay[:-reach], 2 * reach
    return values


def true_places(flags: Values, count: int) -> Values:
    """The indices of the `count` true ones among `flags` [N]. Knowing that saves a wait for a GPU."""
    if isinstance(flags, Tensor):
        return (~flags).to(torch.uint8).argsort(stable=True)[:count]
    return np.flatnonzero(flags)


def placed_like(array: Array, other: Values) -> Values:
    """`array`, as a tensor on the same device if `other` is one."""
    if not isinstance(other, Tensor):
        return array
    array = array.astype(np.float32) if other.is_mps and array.dtype == np.float64 else array
    return torch.from_numpy(array).to(other.device, non_blocking=other.is_cuda)


def to_host(parts: Sequence[Any]) -> list[Any]:
    """With the tensors among them as arrays. Those on a GPU take one copy, and so one wait."""
    far = [part.detach() for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    if not far:
        return [part.numpy(force=True) if isinstance(part, Tensor) else part for part in parts]
    # The widest come first, so that each is aligned.
    order = sorted(range(len(far)), key=lambda i: -far[i].itemsize)
    joined = torch.cat([_as_bytes(far[i]) for i in order]).cpu()
    pieces = dict(zip(order, joined.split([far[i].nbytes for i in order]), strict=True))
    near = (pieces[i].view(each.dtype).reshape(each.shape) for i, each in enumerate(far))
    return to_host([next(near) if isinstance(p, Tensor) and not p.is_cpu else p for p in parts])


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    # `contiguous` would leave any stride to a tensor of one value or none.
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


class Moments(NamedTuple):
    n: Any
    mean: Any
    variance: Any

    @classmethod
    def of(cls, rows: Values) -> "Moments":
        """Along the first axis, in float64."""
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
