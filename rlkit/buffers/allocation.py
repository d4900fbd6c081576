"""Buffers sized from an example, private or in shared memory, and the shards that large ones are saved in."""

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit import checks
from rlkit.buffers.arrays import Array
from rlkit.buffers.memory import require_memory
from rlkit.buffers.tree import Tree, leaves, map_leaves, named_leaves
from rlkit.errors import UsageError
from rlkit.system.shared_block import SharedBlock, disk_block

_CACHE_LINE = 64


def allocate(
    example: Any,
    shape: Sequence[int],
    *,
    shared: bool = False,
    folder: Path | None = None,
    reserve: Mapping[str, int] | None = None,
    describe: Callable[[tuple[int, ...]], str] = "the shape {}".format,
) -> Any:
    """Zeros like `example`, with `shape` in front: a `Tree` for dicts and tuples, else one array.

    A `shared` tree, or any slice of it, that is sent through `multiprocessing` is the same memory
    on the other side. With `folder` it lies on that disk instead.
    `reserve` names further bytes that a buffer of this shape will call for, and `describe` puts a shape
    in the caller's terms; both serve the memory check.
    """
    shape = tuple(checks.count_or_zero("each size in a buffer's shape", size) for size in shape)
    example = map_leaves(np.asarray, Tree(example) if isinstance(example, Mapping | tuple) else example)
    needs: dict[str, int] = dict(reserve or {})
    for path, leaf in named_leaves(example):
        if leaf.dtype.kind not in "biufc":
            raise UsageError(f"A buffer holds only numbers, but the example's {path or 'value'} is {leaf!r}")
        needs[path or "array"] = needs.get(path or "array", 0) + math.prod(shape) * leaf.nbytes

    def advise(share: float) -> str:
        fitting = _shrink(shape, share)
        return f"What would fit: {describe(fitting)}." if fitting else "Not even one row would fit."

    require_memory(f"a buffer with {describe(shape)}", needs, advise, shared=shared, folder=folder)
    size = sum(_aligned(math.prod(shape) * leaf.nbytes) for leaf in leaves(example)) + _CACHE_LINE
    if folder:
        memory = np.frombuffer(disk_block(size, folder), np.uint8)
    else:
        memory = np.asarray(SharedBlock(size)) if shared else np.zeros(size, np.uint8)
        # Take every page now. Then the next check, in any process, finds this buffer counted as used,
        # and a run cannot be killed hours later as the buffer fills.
        memory[:: mmap.PAGESIZE] = 0
    offset = -memory.ctypes.data % _CACHE_LINE

    def place(leaf: Array) -> Array:
        nonlocal offset
        array: Array = np.ndarray(shape + leaf.shape, leaf.dtype, memory, offset)
        offset += _aligned(array.nbytes)
        return array

    return map_leaves(place, example)


def seal(tree: Tree) -> None:
    """Say that every process that needs this shared tree has it. Then no crash can leak it."""
    for leaf in leaves(tree):
        if block := _block_under(leaf):
            block.seal()


def pin(tree: Tree, device: torch.device) -> None:
    """Page-lock a shared tree where it lies, so that copies from it to a GPU overlap other work."""
    if block := _block_under(leaves(tree)[0]):
        block.pin(device)


def _aligned(size: int) -> int:
    return size + -size % _CACHE_LINE


def _shrink(shape: tuple[int, ...], share: float) -> tuple[int, ...] | None:
    """A shape of at most `share` of the cells, cutting the largest dimensions first."""
    cells, sizes = int(math.prod(shape) * share), list(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        # Two rows are the least that hold a step and its successor.
        sizes[axis] = min(shape[axis], max(2, cells // (math.prod(sizes) // sizes[axis])))
        if math.prod(sizes) <= cells:
            return tuple(sizes)
    return None


def _block_under(leaf: Any) -> SharedBlock | None:
    while isinstance(leaf, np.ndarray):
        leaf = leaf.base
    return leaf if isinstance(leaf, SharedBlock) else None


class _SharedView(NamedTuple):
    """Pickles as the same view of the same block."""

    block: SharedBlock
    array: Array

    def __reduce__(self) -> tuple[Any, ...]:
        offset = self.array.ctypes.data - self.block.address
        return _view, (self.block, self.array.shape, self.array.dtype, offset, self.array.strides)


def _view(block: SharedBlock, shape: Any, dtype: Any, offset: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.asarray(block), offset, strides)


def _reduce_tree(tree: Tree) -> tuple[Any, ...]:
    fields = {
        name: _SharedView(block, field) if (block := _block_under(field)) else field
        for name, field in tree.items()
    }
    return Tree, (fields,)


# Only `multiprocessing` shares. `pickle` and `copy.deepcopy` copy the values, as they do for an array.
ForkingPickler.register(Tree, _reduce_tree)


@dataclass(eq=False)
class Shard:
    """Named arrays that never change, as a value in a `state_dict`.

    The first checkpoint to hold it writes a file and notes it here, and later ones link to that file.
    """

    read: Callable[[], dict[str, Array]]
    path: Path | None = None
    sha256: str = ""

    @property
    def is_saved(self) -> bool:
        return self.path is not None and self.path.exists()
