"""Large observations, kept apart from their rows so that a stacked frame is stored once."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit import checks
from rlkit.buffers import Array
from rlkit.buffers.arrays import namespace, to_host
from rlkit.replay.ring import RingBuffer, contiguous, where_true

_DEEPEST_STACK = 32
# Below this, a frame's number costs too much beside the frame. Compression needs more to gain.
_MIN_FRAME_BYTES, _MIN_IMAGE_BYTES = 64, 1024
# Room for frames that compress worse than the first batch's, which come from the starts of episodes.
_COMPRESSION_MARGIN = 2.0
_MIN_SHARE_KEPT = 0.9


def stack_axes(example: Array) -> list[int]:
    """The axes along which an observation like this might be a stack of frames."""
    fitting = (axis for axis in (0, -1) if example.ndim > 1 and 1 < example.shape[axis] <= _DEEPEST_STACK)
    return [axis for axis in fitting if example.nbytes >= _MIN_FRAME_BYTES * example.shape[axis]]


def is_compressible(example: Array) -> bool:
    return example.nbytes >= _MIN_IMAGE_BYTES


def layout_of(leaf: Array, goes_on: Array, compress: bool) -> dict[str, Any] | None:
    """How to keep this leaf of the observations, going by a first batch. None is in its rows, as it is.

    `goes_on` [T, B] says where the next row is a row's successor.
    """
    axis = None
    for candidate in stack_axes(leaf[0, 0]):
        before, after = (_as_frames(rows[goes_on], candidate) for rows in (leaf[:-1], leaf[1:]))
        # An empty board or a black screen looks like a stack too. Growing makes up for a wrong guess.
        is_telling = (before != after).any() or (candidate == 0 and is_compressible(leaf[0, 0, 0]))
        if is_telling and len(after) and (after[:, :-1] == before[:, 1:]).all():
            axis = candidate
            break
    compress = compress and is_compressible(leaf[0, 0])
    if axis is None and not compress:
        return None
    frames = _as_frames(leaf[-1], axis)[:, -1]
    size = frames[0].nbytes
    if compress:
        packed = max(len(_packed(frame)) for frame in frames)
        size = min(math.ceil(_COMPRESSION_MARGIN * packed), _most_packed(size))
    return {"axis": axis, "compress": compress, "frame_bytes": size}


class Frames:
    """The frames of one leaf. An observation becomes the numbers of its frames, which only ever rise.

    Whether it continues a stack is decided by comparing it, so nothing is assumed of resets or padding.
    """

    def __init__(self, example: Array, layout: dict[str, Any], n_rows: int, batch_rows: int) -> None:
        self._axis, self._compress = layout["axis"], layout["compress"]
        stack = _as_frames(example[None], self._axis)[0]
        self.depth, self._frame = len(stack), stack[0]
        most = _most_packed(self._frame.nbytes) if self._compress else self._frame.nbytes
        self._layout, self._n_rows, self._batch_bytes = layout, n_rows, self.depth * batch_rows * most
        self._entry = np.zeros((), np.uint8) if self._compress else self._frame

    def nbytes(self, frame_bytes: int | None = None) -> int:
        # An episode's start adds a frame or two, and the last batches must fit whatever they hold.
        rows_bytes = self._n_rows * (frame_bytes or self._layout["frame_bytes"])
        return math.ceil(1.005 * rows_bytes) + 2 * self._batch_bytes

    def allocate(self, folder: Path | None, gpu: torch.device | None) -> None:
        self.ring = RingBuffer([self._entry], self.nbytes() // self._entry.nbytes, folder, gpu)

    def make_room(self, oldest: int, n_rows: int) -> None:
        """Grow, if the next batch could push out the number `oldest` while it serves only `n_rows` rows."""
        used = (self.ring.written - oldest) * self._entry.nbytes
        if used + self._batch_bytes > self.nbytes() and n_rows < _MIN_SHARE_KEPT * self._n_rows:
            frame_bytes = math.ceil(1.2 * max(used / n_rows, self._layout["frame_bytes"]))
            self.ring = self.ring.copy(self.nbytes(frame_bytes) // self._entry.nbytes, self.ring.gpu)
            self._layout["frame_bytes"] = frame_bytes  # which is saved

    def add(self, observations: Any, before: Array | None) -> Array:
        """The numbers [L, B, depth] for observations [L, B, ...] that follow those numbered `before`.

        The frames stay where they lie. Only which of them are new comes to the host.
        """
        xp, rows = namespace(observations), observations.shape[:2]
        stacks = _as_frames(observations.reshape(-1, *observations.shape[2:]), self._axis)
        stacks = contiguous(stacks).reshape(*rows, *stacks.shape[1:])
        flat = stacks.reshape(*stacks.shape[:3], -1)
        shifted, is_new = np.zeros(rows, bool), np.zeros(flat.shape[:3], bool)
        if self.depth > 1:
            found = [(flat[1:, :, :-1] == flat[:-1, :, 1:]).all((2, 3))]
            if before is not None:
                earlier = self._frames(before[:, 1:]).reshape(flat[0, :, 1:].shape)
                found.insert(0, (flat[0, :, :-1] == earlier).all((1, 2))[None])
            shifted[int(before is None) :] = np.concatenate(to_host(found))
        if self.depth > 1 and not shifted.all():
            others = where_true(flat, ~shifted).view(xp.uint8)
            is_new[~shifted, 1:] = to_host([(others[:, 1:] != others[:, :-1]).any(2)])[0]
        is_new[shifted, -1] = is_new[~shifted, 0] = True
        numbers = np.zeros(is_new.shape, np.int64)
        numbers[is_new] = self._store(where_true(stacks, is_new))
        for row, goes_on in zip(numbers, shifted, strict=True):
            if before is not None:
                row[goes_on, :-1] = before[goes_on, 1:]
            before = np.maximum.accumulate(row, 1, out=row)  # which gives a repeat the number before it
        return numbers

    def get(self, numbers: Any) -> Any:
        """The observations [N, ...] for `numbers` [N, depth]."""
        frames = self._frames(numbers)
        if self._axis is None:
            return frames[:, 0]
        return contiguous(namespace(frames).moveaxis(frames, 1, -1)) if self._axis else frames

    def _store(self, frames: Any) -> Array:
        start = self.ring.written
        if not self._compress:
            self.ring.append([frames])
            return np.arange(start, self.ring.written)
        blocks = [_packed(frame) for frame in frames]
        self.ring.append([np.frombuffer(b"".join(blocks), np.uint8)])
        return np.cumsum([start, *map(len, blocks[:-1])])

    def _frames(self, numbers: Any) -> Any:
        if not self._compress:
            return self.ring.take(numbers)[0]
        distinct, places = np.unique(numbers, return_inverse=True)
        sizes = self.ring.take(distinct[:, None] + np.arange(4))[0].view("<u4")[:, 0]
        decompress, spans = lz4().decompress, zip(distinct.tolist(), sizes.tolist(), strict=True)
        unpacked = b"".join(decompress(self.ring.between(at + 4, at + 4 + size)[0]) for at, size in spans)
        frames = np.frombuffer(unpacked, self._frame.dtype).reshape(-1, *self._frame.shape)
        return frames.take(places.reshape(numbers.shape), 0)


def _as_frames(observations: Any, axis: int | None) -> Any:
    """[N, ...] as [N, depth, ...]."""
    if axis is None:
        return observations[:, None]
    return namespace(observations).moveaxis(observations, -1, 1) if axis else observations


def lz4() -> Any:
    return checks.extra("lz4.block", "lz4")


def _packed(frame: Array) -> bytes:
    block: bytes = lz4().compress(frame.tobytes())
    return len(block).to_bytes(4, "little") + block


def _most_packed(size: int) -> int:
    """lz4's bound for what does not compress, with the two lengths in front."""
    return size + size // 255 + 24
