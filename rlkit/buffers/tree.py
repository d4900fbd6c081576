"""`Tree`, nested arrays that slice and assign as one, and functions over trees and other nested values.

Functions that take a `node` treat a bare array as a tree with one leaf.
"""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers.arrays import Array, namespace

_Fields: TypeAlias = "Tree | Mapping[Any, object] | tuple[object, ...]"


class Tree:
    """Named arrays, or further trees, that share their leading dimensions.

    A string index or an attribute selects a field. Any other index applies to every leaf:
    `tree[3, 1:]` is a tree of views, and `tree[3] = other` copies field by field.
    A tuple's fields are named "0", "1" and so on, because an integer index selects a row.
    """

    __slots__ = ("_fields",)

    def __init__(self, fields: _Fields) -> None:
        self._fields: dict[str, Any] = {
            name: Tree(value) if isinstance(value, Mapping | tuple) else value
            for name, value in _by_name(fields).items()
        }

    def __getitem__(self, index: object) -> Any:
        if isinstance(index, str):
            return self._fields[index]
        return Tree({name: field[index] for name, field in self._fields.items()})

    def __setitem__(self, index: object, value: object) -> None:
        if isinstance(index, str):
            self._fields[index][...] = value
        elif isinstance(value, Tree | Mapping | tuple):
            values = _by_name(value)
            if values.keys() != self._fields.keys():
                raise KeyError(f"cannot assign the fields {list(values)} to a tree of {list(self._fields)}")
            for name, field in self._fields.items():
                field[index] = values[name]
        else:
            for field in self._fields.values():
                field[index] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"this tree has no field {name!r}")
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __repr__(self) -> str:
        fields = (f"{path}: {leaf.dtype}{list(leaf.shape)}" for path, leaf in named_leaves(self))
        return f"Tree({', '.join(fields)})"

    def keys(self) -> KeysView[str]:
        """The names of the fields."""
        return self._fields.keys()

    def items(self) -> ItemsView[str, Any]:
        """Each field's name, with its array or tree."""
        return self._fields.items()

    def torch(self) -> "Tree":
        """Returns a tree of tensors that share this tree's memory."""
        return Tree(map_leaves(torch.as_tensor, self))

    def numpy(self) -> "Tree":
        """Returns a tree of numpy arrays that share this tree's memory."""
        return Tree(map_leaves(np.asarray, self))


Field = Array | Tree
"""A buffer's observations or actions: one array, or a tree of them for a Dict or Tuple space."""


def map_leaves(function: Callable[[Any], object], node: object) -> Any:
    """Applies `function` to each leaf, and returns the results in the structure of `node`."""
    if isinstance(node, Tree):
        return Tree({name: map_leaves(function, field) for name, field in node.items()})
    return function(node)


def named_leaves(node: object, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, Tree):
        for name, field in node.items():
            yield from named_leaves(field, f"{path}.{name}" if path else name)
    else:
        yield path, node


def leaves(node: object) -> list[Any]:
    return [leaf for _, leaf in named_leaves(node)] if isinstance(node, Tree) else [node]


def concatenate(nodes: Sequence[Any], axis: int) -> Any:
    """Concatenates arrays, or trees of the same structure leaf by leaf. Returns None for Nones."""
    if isinstance(nodes[0], Tree):
        return Tree({name: concatenate([node[name] for node in nodes], axis) for name in nodes[0]})
    return None if nodes[0] is None else namespace(nodes[0]).concatenate(nodes, axis)


def to_device(array: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns `array` as a tensor on `device`. It avoids a copy on the CPU, and images stay uint8."""
    if isinstance(array, torch.Tensor):
        return array.to(device)
    array = array.astype(dtype_on(device, array.dtype), copy=False)
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def dtype_on(device: torch.device, dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.dtype(np.int64)  # torch can do little with wide unsigned types
    # MPS has no float64, and other GPUs are slow at it.
    return np.dtype(np.float32) if dtype == np.float64 and device.type != "cpu" else dtype


def _by_name(fields: _Fields) -> dict[str, object]:
    items = enumerate(fields) if isinstance(fields, tuple) else fields.items()
    return {str(name): value for name, value in items}


def map_nested(function: Callable[[Any], object], nest: Any, kind: type = Tensor) -> Any:
    """Applies `function` to each value of type `kind` in nested dicts, lists and tuples. Keeps the rest."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        return {key: map_nested(function, part, kind) for key, part in nest.items()}
    if type(nest) in (tuple, list):
        return type(nest)([map_nested(function, part, kind) for part in nest])
    return nest


def tensors_in(nest: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_nested(tensors.append, nest)
    return tensors
