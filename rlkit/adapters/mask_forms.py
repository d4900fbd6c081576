"""The forms that an env may give a mask in: flat, or part by part, where a part's may be a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Space

from rlkit.adapters import spaces
from rlkit.buffers import Array
from rlkit.errors import UsageError

Given = tuple[tuple[int, ...], ...]
"""For each discrete part, the parts whose choices index its mask. Empty if no mask depends on another."""


def part_sizes(space: Space[Any]) -> list[int]:
    """The number of values of each discrete part."""
    choices = spaces.choices(space)
    return choices[0].ravel().tolist() if choices else []


def by_part(raw: Any, space: Space[Any], name: str, first: int = 0) -> dict[int, Any]:
    """The mask of each part that `raw` names, or None, by the part's number and in the order of `raw`."""
    sizes, children = part_sizes(space), spaces.children(space)
    if raw is None or not sizes:
        return dict.fromkeys(range(first, first + len(sizes)))
    if children is not None and not _is_flat(raw):
        starts = np.cumsum([first, *(len(part_sizes(child)) for _, child in children)]).tolist()
        places = {key: (child, start) for (key, child), start in zip(children, starts, strict=False)}
        masks = raw if isinstance(raw, Mapping) else dict(enumerate(raw))
        if not masks.keys() <= places.keys() or not (isinstance(space, Dict) or len(masks) == len(places)):
            raise UsageError(f"{name} has the parts {list(masks)}, but the action has {list(places)}")
        found = (by_part(masks[key], places[key][0], f"{name}[{key!r}]", places[key][1]) for key in masks)
        return {part: mask for own in found for part, mask in own.items()}
    rows = _rows(raw)
    lengths = [len(row) for row in rows]
    if lengths == [sum(sizes)]:
        return dict(enumerate(np.split(rows[0], np.cumsum(sizes)[:-1]), first))
    if lengths == sizes:
        return dict(enumerate(rows, first))
    tables = [raw] if isinstance(space, Discrete) else [] if _is_flat(raw) else list(raw)
    if [{len(row) for row in _rows(table)} for table in tables] == [{size} for size in sizes]:
        return dict(enumerate(map(np.asarray, tables), first))
    shape = f"shape {np.shape(raw)}" if len(set(lengths)) < 2 else f"arrays of lengths {lengths}"
    split = f", or one array for each part, of lengths {sizes}" if len(sizes) > 1 else ""
    raise UsageError(f"{name} has {shape}, but {space} needs shape {(sum(sizes),)}{split}")


def find_given(raw: Any, space: Space[Any], name: str) -> Given:
    """A table's leading axes stand for the parts just before it, and an axis of size 1 for none."""
    sizes, masks = part_sizes(space), by_part(raw, space, name)
    order = [part for part in range(len(sizes)) if part not in masks] + list(masks)
    given: list[tuple[int, ...]] = [()] * len(sizes)
    for position, part in enumerate(order):
        axes = masks[part].shape[:-1] if masks.get(part) is not None else ()
        pairs = [(size, parent) for size, parent in zip(axes[::-1], order[:position][::-1], strict=False)]
        pairs = [(size, parent) for size, parent in reversed(pairs) if size > 1]
        if [sizes[parent] for _, parent in pairs] != [size for size in axes if size > 1]:
            raise UsageError(
                f"{name} has shape {masks[part].shape} for a part of {sizes[part]} values, but the parts "
                f"before it have {[sizes[parent] for parent in order[:position]]} values. It needs shape "
                f"{(sizes[part],)}, after an axis for each part that it depends on. List those parts first "
                "(in a mask's space too: gymnasium sorts a Dict's keys unless it is given pairs)"
            )
        given[part] = tuple(parent for _, parent in pairs)
    return tuple(given) if any(given) else ()


def _is_flat(raw: Any) -> bool:
    if not isinstance(raw, list | tuple):
        return not isinstance(raw, Mapping) and np.ndim(raw) < 2 and np.asarray(raw).dtype != object
    return all(entry is not None and np.isscalar(entry) for entry in raw)


def _rows(raw: Any) -> list[Array]:
    """The innermost arrays of a nested mask."""
    if not isinstance(raw, list | tuple):
        raw = np.atleast_1d(raw)
    if len(raw) == 0 or (not isinstance(raw[0], list | tuple) and np.ndim(raw[0]) == 0):
        return [np.asarray(raw)]
    return [row for part in raw for row in _rows(part)]
