"""A buffer that is only ever appended to, and forgets its oldest entries."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array, Shard, Tree, allocate, leaves, require_memory
from rlkit.buffers.arrays import namespace, to_host
from rlkit.buffers.tree import dtype_on
from rlkit.capture import uploaded
from rlkit.errors import NotEnoughMemoryError, UsageError

SHARD_BYTES = 2**24
# What a replay on a GPU leaves free, as a share of its own size. Simulators take more memory as they run.
_SPARE_SHARE = 0.5


class RingBuffer:
    """Entries are numbered from 0 for ever, and those from `oldest` up to `written` are there.

    An entry is a list of arrays, shaped as `example`. Nothing that was written changes, so each aligned run
    of entries is saved once, as a `Shard`.

    With `gpu` the arrays are tensors there. Those whose places are in `mirrored` can be read on the host
    without a wait, wherever the ring is. Append them as numpy arrays.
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
        own: list[Any] = [self._arrays[i] for i in mirrored]
        copies = self._on_host([example[i] for i in mirrored]) if gpu else own
        self._mirrors: dict[int, Array] = dict(zip(mirrored, copies, strict=True))
        self._shard_length = max(1, SHARD_BYTES // sum(leaf.nbytes for leaf in example))
        self._shards: dict[int, tuple[int, Shard]] = {}
        """By the entry that each ends before: the one that it starts at, and itself."""

    def append(self, values: Sequence[Any]) -> None:
        count = len(values[0])
        kept = min(count, self.capacity)
        start = (self.written + count - kept) % self.capacity
        fits = min(kept, self.capacity - start)
        pairs = list(zip(self._arrays, placed(values, self.gpu), strict=True))
        if self.gpu:
            pairs += zip(self._mirrors.values(), to_host([values[i] for i in self._mirrors]), strict=True)
        for array, value in pairs:
            array[start : start + fits] = value[count - kept : count - kept + fits]
            if fits < kept:
                array[: kept - fits] = value[count - kept + fits :]
        self.written += count
        self.oldest = max(self.oldest, self.written - self.capacity)

    def copy(self, capacity: int, gpu: torch.device | None) -> "RingBuffer":
        """With more room, or on a GPU."""
        ring = RingBuffer(self._example, capacity, self._folder, gpu, self._mirrored)
        ring.oldest = ring.written = self.oldest
        for start in range(self.oldest, self.written, self._shard_length):
            ring.append(self.between(start, min(start + self._shard_length, self.written)))
        ring._shards = self._shards
        return ring

    def take(self, numbers: Any) -> list[Any]:
        places = numbers % self.capacity
        if not self.gpu:
            return [array.take(places, 0) for array in self._arrays]
        (places,) = placed([places], self.gpu)
        return [array[places] for array in self._arrays]

    def mirror(self, place: int, numbers: Array | int) -> Array:
        """`take(numbers)[place]`, on the host."""
        return self._mirrors[place].take(numbers % self.capacity, 0)

    def between(self, start: int, stop: int) -> list[Any]:
        """Views, unless they wrap round."""
        first, last = start % self.capacity, start % self.capacity + stop - start
        if last <= self.capacity:
            return [array[first:last] for array in self._arrays]
        join = namespace(self._arrays[0]).concatenate
        return [join([array[first:], array[: last - self.capacity]]) for array in self._arrays]

    def state_dict(self) -> dict[str, Any]:
        """Save it before the next `append`, as it holds no copy."""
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
        pairs = zip(to_host(self.between(start, stop)), self._example, strict=True)
        return {str(i): array.astype(leaf.dtype, copy=False) for i, (array, leaf) in enumerate(pairs)}

    def _on_host(self, example: list[Array]) -> list[Array]:
        return (
            leaves(allocate(Tree(tuple(example)), (self.capacity,), folder=self._folder)) if example else []
        )


def gpu_of(values: Any) -> torch.device | None:
    return values.device if isinstance(values, Tensor) and values.device.type != "cpu" else None


def placed(arrays: Sequence[Any], gpu: torch.device | None) -> Sequence[Any]:
    """On `gpu` by one upload, or without one as they are."""
    return arrays if gpu is None else uploaded(arrays, gpu)


def contiguous(values: Any) -> Any:
    return values.contiguous() if isinstance(values, Tensor) else np.ascontiguousarray(values)


def where_true(values: Any, chosen: Array) -> Any:
    """`values[chosen]`, which on a GPU would wait for the count."""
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
