"""A buffer that is only ever appended to, and forgets its oldest entries."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.buffers import Array, Piece, Tree, allocate, leaves
from rlkit.errors import UsageError

PIECE_BYTES = 2**24


class Ring:
    """Entries are numbered from 0 for ever, and those from `oldest` up to `written` are there.

    An entry is a list of arrays, shaped as `example`. Nothing that was written changes, so each aligned run
    of entries is saved once, as a `Piece`.
    """

    def __init__(self, example: list[Array], capacity: int, folder: Path | None = None) -> None:
        self._arrays: list[Array] = leaves(allocate(Tree(tuple(example)), (capacity,), folder=folder))
        self.capacity, self.oldest, self.written, self._folder = capacity, 0, 0, folder
        self._piece_length = max(1, PIECE_BYTES // sum(leaf.nbytes for leaf in example))
        self._pieces: dict[int, tuple[int, Piece]] = {}
        """By the entry that each ends before: the one that it starts at, and itself."""

    def append(self, values: list[Array]) -> None:
        count = len(values[0])
        kept = min(count, self.capacity)
        start = (self.written + count - kept) % self.capacity
        fits = min(kept, self.capacity - start)
        for array, value in zip(self._arrays, values, strict=True):
            array[start : start + fits] = value[count - kept : count - kept + fits]
            if fits < kept:
                array[: kept - fits] = value[count - kept + fits :]
        self.written += count
        self.oldest = max(self.oldest, self.written - self.capacity)

    def grown(self, capacity: int) -> "Ring":
        ring = Ring(
            [np.zeros(array.shape[1:], array.dtype) for array in self._arrays], capacity, self._folder
        )
        ring.oldest = ring.written = self.oldest
        for start in range(self.oldest, self.written, self._piece_length):
            ring.append(self.between(start, min(start + self._piece_length, self.written)))
        ring._pieces = self._pieces
        return ring

    def take(self, numbers: Array) -> list[Array]:
        places = numbers % self.capacity
        return [array.take(places, 0) for array in self._arrays]

    def between(self, start: int, stop: int) -> list[Array]:
        """Views, unless they wrap round."""
        first, last = start % self.capacity, start % self.capacity + stop - start
        if last <= self.capacity:
            return [array[first:last] for array in self._arrays]
        return [np.concatenate([array[first:], array[: last - self.capacity]]) for array in self._arrays]

    def state_dict(self) -> dict[str, Any]:
        """Save it before the next `append`, as it holds no copy."""
        length, earlier, self._pieces = self._piece_length, self._pieces, {}
        for edge in range(self.oldest - self.oldest % length, self.written, length):
            start, stop = max(edge, self.oldest), min(edge + length, self.written)
            is_saved = stop in earlier and earlier[stop][1].is_saved
            self._pieces[stop] = (
                earlier[stop] if is_saved else (start, Piece(partial(self._read, start, stop)))
            )
        return {"oldest": self.oldest, "pieces": [[stop, *saved] for stop, saved in self._pieces.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.oldest, self._pieces = state["oldest"], {}
        for stop, start, piece in state["pieces"]:
            self.written, self._pieces[stop], arrays = start, (start, piece), piece.read()
            self.append([arrays[str(i)] for i in range(len(arrays))])

    def _read(self, start: int, stop: int) -> dict[str, Array]:
        if start < self.oldest:
            raise UsageError("This replay has moved on since its state_dict was taken. Take a new one.")
        return {str(i): array for i, array in enumerate(self.between(start, stop))}
