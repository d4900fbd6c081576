"""Parses the forms of an action mask: flat, or one mask per discrete part of the action.

A part's mask is a row, a board (one square per action) or a table (one row per choice of earlier parts).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from rlkit.adapters import spaces
from rlkit.adapters.conversion import as_numbers, entries_of
from rlkit.adapters.spaces import Space
from rlkit.buffers import Array
from rlkit.errors import UsageError

Given = tuple[tuple[int, ...], ...]
"""For each discrete part, the parts whose choices index its mask. Empty if no mask depends on another."""


def part_sizes(space: Space) -> list[int]:
    """Returns the number of values of each discrete part."""
    choices = spaces.choices(space)
    return choices[0].ravel().tolist() if choices else []


def by_part(raw: object, space: Space, name: str) -> dict[int, Any]:
    """Maps the index of each part in `raw` to its mask or None, in the order of `raw`."""
    return _by_part(_plain(raw, name), space, name, 0)


def not_binary(raw: object, name: str) -> UsageError:
    return UsageError(f"{name} must hold only 1 or true (legal) and 0 or false, but is {raw!r:.200}")


def _plain(raw: object, name: str) -> object:
    """Returns `raw` with the same nesting, but made only of dicts, lists, None and numeric arrays."""
    if raw is None:
        return None
    if isinstance(raw, Mapping):
        return {key: _plain(part, name) for key, part in raw.items()}
    entries = entries_of(raw)
    if entries and not all(map(np.isscalar, entries)):
        parts = [_plain(entry, name) for entry in entries]
        if not all(isinstance(part, np.ndarray) and part.ndim == 0 for part in parts):
            return parts
    try:
        return as_numbers(raw, name)
    except UsageError:
        raise not_binary(raw, name) from None


def _by_part(raw: Any, space: Space, name: str, first: int) -> dict[int, Array | None]:
    sizes, children = part_sizes(space), spaces.children(space)
    if raw is None or not sizes:
        return dict.fromkeys(range(first, first + len(sizes)))
    if children is not None and not _is_flat(raw):
        starts = np.cumsum([first, *(len(part_sizes(child)) for _, child in children)]).tolist()
        places = {key: (child, start) for (key, child), start in zip(children, starts, strict=False)}
        masks = raw if isinstance(raw, Mapping) else dict(enumerate(raw))
        if not masks.keys() <= places.keys() or not (isinstance(space, Dict) or len(masks) == len(places)):
            raise UsageError(f"{name} has the parts {list(masks)}, but the action has {list(places)}")
        nested = (_by_part(masks[key], places[key][0], f"{name}[{key!r}]", places[key][1]) for key in masks)
        return {part: mask for child_masks in nested for part, mask in child_masks.items()}
    if isinstance(raw, Mapping):
        raise UsageError(f"{name} has the parts {list(raw)}, but the action is {space}")
    rows = _rows(raw, name)
    lengths = [len(row) for row in rows]
    if lengths == sizes:
        return dict(enumerate(rows, first))
    # The mask is a single row, a single column, or a board with one square per action.
    if sum(lengths) == sum(sizes) and (len(rows) in (1, sum(sizes)) or len(sizes) == 1):
        return dict(enumerate(np.split(np.concatenate(rows), np.cumsum(sizes)[:-1]), first))
    parts = [raw] if isinstance(space, Discrete) else [] if _is_flat(raw) else list(raw)
    if len(parts) == len(sizes):
        part_masks = [_board_or_table(part, size, name) for part, size in zip(parts, sizes, strict=True)]
        if all(part is not None for part in part_masks):
            return dict(enumerate(part_masks, first))
    shape = f"arrays of lengths {lengths}"
    if len(set(lengths)) < 2:
        shape = f"shape {as_numbers(raw, name).shape}"
    split = f", or one array for each part, of lengths {sizes}" if len(sizes) > 1 else ""
    raise UsageError(f"{name} has {shape}, but {space} needs shape {(sum(sizes),)}{split}")


def find_given(raw: object, space: Space, name: str) -> Given:
    """Infers which parts each part's mask depends on.

    A table's leading axes correspond to the parts just before it. An axis of size 1 means no dependence.
    """
    sizes, masks = part_sizes(space), by_part(raw, space, name)
    order = [part for part in range(len(sizes)) if part not in masks] + list(masks)
    given: list[tuple[int, ...]] = [()] * len(sizes)
    for position, part in enumerate(order):
        axes = masks[part].shape[:-1] if masks.get(part) is not None else ()
        aligned = [(size, parent) for size, parent in zip(axes[::-1], order[:position][::-1], strict=False)]
        aligned = [(size, parent) for size, parent in reversed(aligned) if size > 1]
        if [sizes[parent] for _, parent in aligned] != [size for size in axes if size > 1]:
            raise UsageError(
                f"{name} has shape {masks[part].shape} for a part of {sizes[part]} values, but the parts "
                f"before it have {[sizes[parent] for parent in order[:position]]} values. It needs shape "
                f"{(sizes[part],)}, after an axis for each part that it depends on. List those parts first "
                "(in a mask's space too: gymnasium sorts a Dict's keys unless it is given pairs)"
            )
        given[part] = tuple(parent for _, parent in aligned)
    return tuple(given) if any(given) else ()


def _board_or_table(raw: object, size: int, name: str) -> Array | None:
    rows = _rows(raw, name)
    if sum(map(len, rows)) == size:
        return np.concatenate(rows)
    return as_numbers(raw, name) if {len(row) for row in rows} == {size} else None


def _is_flat(raw: object) -> bool:
    return isinstance(raw, np.ndarray) and raw.ndim < 2


def _rows(raw: object, name: str) -> list[Array]:
    """Returns the innermost, one-dimensional arrays of a nested mask."""
    if isinstance(raw, list):
        return [row for part in raw for row in _rows(part, name)]
    if not isinstance(raw, np.ndarray):
        raise not_binary(raw, name)
    return list(raw.reshape(-1, raw.shape[-1])) if raw.ndim > 1 and raw.size else [raw.ravel()]
