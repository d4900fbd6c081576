"""Rows that pile up in memory, which is checked before it is taken."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.buffers import Tree, leaves, map_leaves, require_memory
from rlkit.buffers.tree import named_leaves

_LEAST_GROWTH_BYTES = 2**20
# Fewer say too little of how long the others will be.
_LEAST_EPISODES_TO_JUDGE = 3


class Recording:
    """The rows of a given number of episodes. It refuses as soon as it is clear that they will not fit."""

    def __init__(self, example: Mapping[str, Any], episodes: int) -> None:
        self._rows: Tree = map_leaves(_no_rows_like, Tree(example))
        self._row_bytes = {
            name: leaf.itemsize * math.prod(leaf.shape[1:]) for name, leaf in named_leaves(self._rows)
        }
        self._episodes, self._size, self._capacity = episodes, 0, 0
        self._ends = [0]
        self._next_check = _LEAST_EPISODES_TO_JUDGE
        self._require(episodes, f"{episodes:,} episodes, even of one step each")

    def add(self, row: Mapping[str, Any]) -> None:
        if self._size == self._capacity:
            more = max(1, self._size // 16, _LEAST_GROWTH_BYTES // sum(self._row_bytes.values()))
            self._require(more, f"episode {len(self._ends):,}, after {self._size:,} steps in all")
            self._resize(self._size + more)
        self._rows[self._size] = row
        self._size += 1

    def end_episode(self) -> None:
        self._ends.append(self._size)
        if (done := len(self._ends) - 1) < self._next_check:
            return
        self._next_check += 1 + done // 8  # since a check costs more than a short episode
        lengths, left = np.diff(self._ends), self._episodes - done
        # On the low side, so that a few long episodes do not get a recording refused that would have fitted.
        length = int(max(lengths.min(), lengths.mean() - 3 * lengths.std(ddof=1) / math.sqrt(done)))
        rows = max(0, self._size + left * length - self._capacity)
        self._require(rows, f"{left:,} more episodes of about {length:,} steps")

    def finish(self) -> Tree:
        self._resize(self._size)
        return self._rows

    def _resize(self, capacity: int) -> None:
        """In place, where the allocator moves a large array's pages and copies nothing."""
        for leaf in leaves(self._rows):
            leaf.resize((capacity, *leaf.shape[1:]), refcheck=False)
        self._capacity = capacity

    def _require(self, rows: int, what: str) -> None:
        def advise(share: float) -> str:
            if not self._size:
                return "Record far fewer episodes (--episodes)."
            fitting = int((self._size + share * rows) * (len(self._ends) - 1) / max(1, self._ends[-1]))
            fewer = f"Record at most {fitting:,} episodes (--episodes), or cut" if fitting else "Cut"
            return f"{fewer} each one shorter with step_limit (--step-limit)."

        require_memory(f"recording {what}", {n: rows * size for n, size in self._row_bytes.items()}, advise)


def _no_rows_like(example: Any) -> Any:
    return np.empty((0, *np.shape(example)), np.asarray(example).dtype)
