"""Tensors in nested dicts, tuples and lists."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_nested(function: Callable[[Any], Any], nest: Any, kind: type = Tensor) -> Any:
    """`function` of each value of this `kind`. All else stays as it is."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        return {key: map_nested(function, part, kind) for key, part in nest.items()}
    if type(nest) in (tuple, list):
        return type(nest)([map_nested(function, part, kind) for part in nest])
    return nest


def tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(found.append, nest)
    return found
