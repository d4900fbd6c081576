"""A sum tree, for sampling in proportion to priorities."""

import numpy as np

from rlkit.buffers import Array

# A wide tree has few levels, and each level costs a handful of numpy calls whatever its width.
_WIDTH = 32


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        """The levels from the leaves up. Each row of a level holds the children of one node of the next."""
        while not self._levels or size > 1:
            size = -(-size // _WIDTH)
            self._levels.append(np.full((size, _WIDTH), 0.0))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def __getitem__(self, indices: Array) -> Array:
        return self._levels[0].take(indices)

    def __setitem__(self, indices: Array, priorities: Array | float) -> None:
        # Sums are recomputed rather than adjusted, so that rounding errors cannot accumulate.
        for level in self._levels:
            level.reshape(-1)[indices] = priorities
            indices = np.unique(indices // _WIDTH)
            priorities = level[indices].sum(1)

    def find(self, fractions: Array) -> Array:
        """Returns the leaves at these fractions (0 to 1) of the total priority, never one with priority 0."""
        remaining, nodes, rows = (
            fractions * self.total,
            np.zeros(len(fractions), np.int64),
            np.arange(len(fractions)),
        )
        for level in reversed(self._levels):
            sums = level[nodes].cumsum(1)
            remaining = np.minimum(remaining, np.nextafter(sums[:, -1], 0))
            child = (sums <= remaining[:, None]).sum(1)
            remaining -= np.where(child > 0, sums[rows, child - 1], 0)
            nodes = nodes * _WIDTH + child
        return nodes
