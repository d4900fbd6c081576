"""Checks and flattens the action masks of many observations at once."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rlkit.adapters import EnvSpec
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.mask_forms import by_part
from rlkit.adapters.masks import MaskReader, mask_shapes, mask_spans
from rlkit.buffers import Array
from rlkit.errors import UsageError


class BatchMaskReader:
    """Screens whole arrays for faults. `MaskReader` has the last word on each row that may have one."""

    def __init__(self, spec: EnvSpec) -> None:
        self._space, self._given = spec.action_space, spec.mask_given
        self._read_one = MaskReader(spec.action_space, spec.mask_source).read
        self._shapes = mask_shapes(spec.action_space, spec.mask_source)
        self._spans = mask_spans(self._shapes)
        self.size = self._spans[-1][1]

    def read(self, masks: Any, rows: range) -> Array:
        """Returns these rows as bools [rows, size]. `masks` is a sequence, or a dict or tuple of them."""
        legal, is_doubtful = np.empty((len(rows), self.size), bool), np.ones(len(rows), bool)
        legal[0] = self._row(masks, rows[0])  # which shows that the form of the masks is right
        with suppress(UsageError):  # masks that do not stack are read one by one
            flat = self._flattened(_taken(masks, slice(rows.start, rows.stop)))
            legal = flat == 1
            is_doubtful = (legal != flat).any(1) | self._may_leave_no_action(legal)
        for i in np.flatnonzero(is_doubtful):
            legal[i] = self._row(masks, rows[i])
        return legal

    def _row(self, masks: object, row: int) -> Array:
        try:
            return self._read_one(_taken(masks, row))
        except UsageError as error:
            raise UsageError(f"In row {row}, {error}") from None

    def _flattened(self, masks: object) -> Array:
        """Numbers the entries of one row, and lets `by_part` say which part each belongs to."""
        if not isinstance(masks, Mapping | tuple):
            masks = as_numbers(masks, "the masks")
            if masks.shape[1:] == (self.size,):
                return masks
        blocks: list[Array] = []

        def numbered(part: object) -> Array:
            array, start = as_numbers(part, "the masks"), sum(block.shape[1] for block in blocks)
            blocks.append(array.reshape(len(array), -1))
            return start + np.arange(math.prod(array.shape[1:])).reshape(array.shape[1:])

        places = by_part(map_parts(numbered, masks), self._space, "the masks")
        columns = []
        for part, shape in enumerate(self._shapes):
            # A part without a mask reads a last column, in which all is legal.
            place = np.array([-1]) if places.get(part) is None else places[part]
            columns.append((np.broadcast_to(place, shape) if place.ndim == 1 else place).ravel())
        return np.hstack([*blocks, np.ones((len(blocks[0]), 1), bool)])[:, np.concatenate(columns)]

    def _may_leave_no_action(self, legal: Array) -> Array:
        """True for each row with an empty part. With conditional masks, it may be true for a few more."""
        spans = zip(self._spans, self._shapes, strict=True)
        tables = [legal[:, start:end].reshape(-1, *shape) for (start, end), shape in spans]

        def reachable(table: Any, part: int) -> Any:
            for parent in self._given[part] if self._given else ():
                allowed = reachable(tables[parent], parent)
                table = (table & allowed.reshape(*allowed.shape, *[1] * (table.ndim - 2))).any(1)
            return table

        return np.logical_or.reduce([reachable(~table.any(-1), i) for i, table in enumerate(tables)])  # type: ignore[no-any-return]


def map_parts(function: Callable[[Any], object], masks: object) -> Any:
    """Applies `function` to each sequence in nested dicts and tuples. None stands for a part with no mask."""
    if isinstance(masks, Mapping):
        return {key: map_parts(function, part) for key, part in masks.items()}
    if isinstance(masks, tuple):
        return tuple(map_parts(function, part) for part in masks)
    return None if masks is None else function(masks)


def _taken(masks: object, index: int | slice) -> object:
    return map_parts(lambda part: part[index], masks)
