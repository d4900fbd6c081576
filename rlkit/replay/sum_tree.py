"""Drawing in proportion to priorities."""

import numpy as np

from rlkit.buffers import Array

# A wide tree has few levels, and each level costs a handful of numpy calls whatever its width.
_WIDTH = 32


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        """From the leaves up. A level's row holds the children of one node of the next."""
        while not self._levels or size > 1:
            size = -(-size // _WIDTH)
            self._levels.append(np.full((size, _WIDTH), 0.0))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def __getitem__(self, places: Array) -> Array:
        return self._levels[0].take(places)

    def __setitem__(self, places: Array, priorities: Array | float) -> None:
        # Sums are worked out anew, never adjusted, so that rounding cannot build up.
        for level in self._levels:
            level.reshape(-1)[places] = priorities
            places = np.unique(places // _WIDTH)
            priorities = level[places].sum(1)

    def find(self, shares: Array) -> Array:
        """The leaves at these shares, from 0 to 1, of the way through the total. None has priority 0."""
        left, nodes, rows = shares * self.total, np.zeros(len(shares), np.int64), np.arange(len(shares))
        for level in reversed(self._levels):
            sums = level[nodes].cumsum(1)
            left = np.minimum(left, np.nextafter(sums[:, -1], 0))
            child = (sums <= left[:, None]).sum(1)
            left -= np.where(child > 0, sums[rows, child - 1], 0)
            nodes = nodes * _WIDTH + child
        return nodes
