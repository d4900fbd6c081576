"""An append-only ring buffer on the host or on a GPU, and helpers for placing its arrays."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array, ArrayOrTensor, Shard, Tree, allocate, leaves, require_memory
from rlkit.buffers.arrays import Values, namespace, to_host
from rlkit.buffers.tree import dtype_on
from rlkit.capture import uploaded
from rlkit.errors import NotEnoughMemoryError, UsageError

SHARD_BYTES = 2**24
# A replay on a GPU leaves this fraction of its own size free, because simulators grow as they run.
_SPARE_SHARE = 0.5


class RingBuffer:
    """A ring buffer whose indices count up from 0 and never wrap. It holds `oldest` up to `written`.

    An entry is a list of arrays shaped like `example`. Entries never change, so each aligned block of them is
    saved only once, as a `Shard`.

    With `gpu`, the arrays are tensors on that GPU. The fields listed in `mirrored` are also kept on the host,
    where reading them does not wait for the GPU. Append those fields as numpy arrays.
    """

    def __init__(
        self,
        example: list[Array],
        capacity: int,
        folder: Path | None = None,
        gpu: torch.device | None = None,
        mirrored: Sequence[int] = (),
    ) -> None:
        self._example, self._folder, self._mirrored = example, folder, mirrored
        self.capacity, self.oldest, self.written, self.gpu = capacity, 0, 0, gpu
        self._arrays: list[Any] = zeros_on(gpu, example, capacity) if gpu else self._on_host(example)
        originals: list[Any] = [self._arrays[i] for i in mirrored]
        copies = self._on_host([example[i] for i in mirrored]) if gpu else originals
        self._mirrors: dict[int, Array] = dict(zip(mirrored, copies, strict=True))
        self._shard_length = max(1, SHARD_BYTES // sum(leaf.nbytes for leaf in example))
        self._shards: dict[int, tuple[int, Shard]] = {}
        """Maps each shard's stop index to its start index and the shard."""

    def append(self, values: Sequence[ArrayOrTensor]) -> None:
        count = len(values[0])
        kept = min(count, self.capacity)
        start = (self.written + count - kept) % self.capacity
        fits = min(kept, self.capacity - start)
        writes = list(zip(self._arrays, placed(values, self.gpu), strict=True))
        if self.gpu:
            writes += zip(self._mirrors.values(), to_host([values[i] for i in self._mirrors]), strict=True)
        for array, value in writes:
            array[start : start + fits] = value[count - kept : count - kept + fits]
            if fits < kept:
                array[: kept - fits] = value[count - kept + fits :]
        self.written += count
        self.oldest = max(self.oldest, self.written - self.capacity)

    def copy(self, capacity: int, gpu: torch.device | None) -> "RingBuffer":
        """Returns a copy with a larger capacity, or on a GPU."""
        ring = RingBuffer(self._example, capacity, self._folder, gpu, self._mirrored)
        ring.oldest = ring.written = self.oldest
        for start in range(self.oldest, self.written, self._shard_length):
            ring.append(self.between(start, min(start + self._shard_length, self.written)))
        ring._shards = self._shards
        return ring

    def take(self, indices: ArrayOrTensor) -> list[Any]:
        slots = indices % self.capacity
        if not self.gpu:
            return [array.take(slots, 0) for array in self._arrays]
        (slots,) = placed([slots], self.gpu)
        return [array[slots] for array in self._arrays]

    def mirror(self, field: int, indices: Array | int) -> Array:
        """Returns `take(indices)[field]` from the host's copy."""
        return self._mirrors[field].take(indices % self.capacity, 0)

    def between(self, start: int, stop: int) -> list[Any]:
        """Returns the entries from `start` up to `stop`. They are views, unless the range wraps round."""
        first, last = start % self.capacity, start % self.capacity + stop - start
        if last <= self.capacity:
            return [array[first:last] for array in self._arrays]
        join = namespace(self._arrays[0]).concatenate
        return [join([array[first:], array[: last - self.capacity]]) for array in self._arrays]

    def state_dict(self) -> dict[str, object]:
        """The result holds no copy of the data, so save it before the next `append`."""
        length, earlier, self._shards = self._shard_length, self._shards, {}
        for edge in range(self.oldest - self.oldest % length, self.written, length):
            start, stop = max(edge, self.oldest), min(edge + length, self.written)
            is_saved = stop in earlier and earlier[stop][1].is_saved
            self._shards[stop] = (
                earlier[stop] if is_saved else (start, Shard(partial(self._read, start, stop)))
            )
        return {"oldest": self.oldest, "pieces": [[stop, *saved] for stop, saved in self._shards.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.oldest, self._shards = state["oldest"], {}
        for stop, start, shard in state["pieces"]:
            self.written, self._shards[stop], arrays = start, (start, shard), shard.read()
            self.append([arrays[str(i)] for i in range(len(arrays))])

    def _read(self, start: int, stop: int) -> dict[str, Array]:
        if start < self.oldest:
            raise UsageError("This replay has moved on since its state_dict was taken. Take a new one.")
        fields = zip(to_host(self.between(start, stop)), self._example, strict=True)
        return {str(i): array.astype(leaf.dtype, copy=False) for i, (array, leaf) in enumerate(fields)}

    def _on_host(self, example: list[Array]) -> list[Array]:
        return (
            leaves(allocate(Tree(tuple(example)), (self.capacity,), folder=self._folder)) if example else []
        )


def gpu_of(values: object) -> torch.device | None:
    return values.device if isinstance(values, Tensor) and values.device.type != "cpu" else None


def placed(arrays: Sequence[ArrayOrTensor], gpu: torch.device | None) -> Sequence[Any]:
    """Moves the arrays to `gpu` in one upload. Returns them unchanged if `gpu` is None."""
    return arrays if gpu is None else uploaded(arrays, gpu)


def contiguous(values: Values) -> Values:
    return values.contiguous() if isinstance(values, Tensor) else np.ascontiguousarray(values)


def where_true(values: Values, chosen: Array) -> Any:
    """Returns `values[chosen]` without waiting for the GPU, which boolean indexing would do."""
    return values[tuple(placed(chosen.nonzero(), gpu_of(values)))]


def tensor_dtype(example: Array, gpu: torch.device) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype_on(gpu, example.dtype))).dtype


def require_room_on(gpu: torch.device, what: str, needs: Mapping[str, int]) -> None:
    spare = {"(left free for the simulator)": int(_SPARE_SHARE * sum(needs.values()))}
    require_memory(what, {**needs, **spare}, "{:.0%} of this replay_size would fit.".format, device=gpu)


def zeros_on(gpu: torch.device, example: Sequence[Array], length: int) -> list[Tensor]:
    require_room_on(gpu, "the replay", {"its arrays": length * sum(leaf.nbytes for leaf in example)})
    try:
        return [torch.zeros((length, *x.shape), dtype=tensor_dtype(x, gpu), device=gpu) for x in example]
    except RuntimeError as error:  # another process was quicker, or MPS has a limit of its own
        raise NotEnoughMemoryError(f"Not enough memory for the replay on {gpu}: {error}") from None
