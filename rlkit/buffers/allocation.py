"""Allocating buffers in private memory, in shared memory or on disk, and saving large ones as shards."""

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from rlkit import checks
from rlkit.buffers.arrays import Array
from rlkit.buffers.memory import require_memory
from rlkit.buffers.tree import Tree, leaves, map_leaves, named_leaves
from rlkit.errors import UsageError
from rlkit.system.shared_block import SharedBlock, disk_block

_CACHE_LINE = 64


def allocate(
    example: object,
    shape: Sequence[int],
    *,
    shared: bool = False,
    folder: Path | None = None,
    reserve: Mapping[str, int] | None = None,
    describe: Callable[[tuple[int, ...]], str] = "the shape {}".format,
) -> Any:
    """Returns zeros like `example`, with leading `shape`: a `Tree` for dicts and tuples, otherwise an array.

    A `shared` tree, or any slice of it, refers to the same memory after it is sent through `multiprocessing`.
    With `folder`, the buffer is stored on that folder's disk instead.
    The memory check also counts `reserve`, the extra bytes by name that a buffer of this shape will need. Its
    error uses `describe` to put a shape in the caller's terms.
    """
    shape = tuple(checks.count_or_zero("each size in a buffer's shape", size) for size in shape)
    example = map_leaves(np.asarray, Tree(example) if isinstance(example, Mapping | tuple) else example)
    needs: dict[str, int] = dict(reserve or {})
    for path, leaf in named_leaves(example):
        if leaf.dtype.kind not in "biufc":
            raise UsageError(f"A buffer holds only numbers, but the example's {path or 'value'} is {leaf!r}")
        needs[path or "array"] = needs.get(path or "array", 0) + math.prod(shape) * leaf.nbytes

    def advise(fraction: float) -> str:
        fitting = _shrink(shape, fraction)
        return f"What would fit: {describe(fitting)}." if fitting else "Not even one row would fit."

    require_memory(f"a buffer with {describe(shape)}", needs, advise, shared=shared, folder=folder)
    size = sum(_aligned(math.prod(shape) * leaf.nbytes) for leaf in leaves(example)) + _CACHE_LINE
    if folder:
        memory = np.frombuffer(disk_block(size, folder), np.uint8)
    else:
        memory = np.asarray(SharedBlock(size)) if shared else np.zeros(size, np.uint8)
        # Touch every page now, so that later memory checks in any process count this buffer as used, and so
        # that a run cannot be killed hours later when the buffer fills.
        memory[:: mmap.PAGESIZE] = 0
    offset = -memory.ctypes.data % _CACHE_LINE

    def place(leaf: Array) -> Array:
        nonlocal offset
        array: Array = np.ndarray(shape + leaf.shape, leaf.dtype, memory, offset)
        offset += _aligned(array.nbytes)
        return array

    return map_leaves(place, example)


def seal(tree: Tree) -> None:
    """Call once every process has mapped this shared tree. After that, a crash cannot leak its memory."""
    for leaf in leaves(tree):
        if block := _block_under(leaf):
            block.seal()


def pin(tree: Tree, device: torch.device) -> None:
    """Page-lock a shared tree in place, so that copies from it to a GPU can overlap other work."""
    if block := _block_under(leaves(tree)[0]):
        block.pin(device)


def _aligned(size: int) -> int:
    return size + -size % _CACHE_LINE


def _shrink(shape: tuple[int, ...], fraction: float) -> tuple[int, ...] | None:
    """Returns a shape with at most `fraction` of the elements, or None. Shrinks the largest axes first."""
    max_elements, sizes = int(math.prod(shape) * fraction), list(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        # A step and its successor need a minimum of two rows.
        sizes[axis] = min(shape[axis], max(2, max_elements // (math.prod(sizes) // sizes[axis])))
        if math.prod(sizes) <= max_elements:
            return tuple(sizes)
    return None


def _block_under(leaf: object) -> SharedBlock | None:
    while isinstance(leaf, np.ndarray):
        leaf = leaf.base
    return leaf if isinstance(leaf, SharedBlock) else None


class _SharedView(NamedTuple):
    """Unpickles as a view of the same shared block, instead of as a copy."""

    block: SharedBlock
    array: Array

    def __reduce__(self) -> tuple[object, ...]:
        offset = self.array.ctypes.data - self.block.address
        return _view, (self.block, self.array.shape, self.array.dtype, offset, self.array.strides)


def _view(
    block: SharedBlock, shape: Sequence[int], dtype: DTypeLike, offset: int, strides: Sequence[int]
) -> Array:
    return np.ndarray(shape, dtype, np.asarray(block), offset, strides)


def _reduce_tree(tree: Tree) -> tuple[type[Tree], tuple[object]]:
    fields = {
        name: _SharedView(block, field) if (block := _block_under(field)) else field
        for name, field in tree.items()
    }
    return Tree, (fields,)


# Only `multiprocessing` shares the memory. `pickle` and `copy.deepcopy` copy the values, as for an array.
ForkingPickler.register(Tree, _reduce_tree)


@dataclass(eq=False)
class Shard:
    """A set of named arrays that never change, for use as a value in a `state_dict`.

    The first checkpoint to save a shard writes a file and records it in `path`. Later checkpoints link to
    that file.
    """

    read: Callable[[], dict[str, Array]]
    path: Path | None = None
    sha256: str = ""

    @property
    def is_saved(self) -> bool:
        return self.path is not None and self.path.exists()
