"""Stores large observations frame by frame, so that each frame of a stack is kept once."""

import math
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict

import numpy as np
import torch

from rlkit import checks
from rlkit.buffers import Array, ArrayOrTensor
from rlkit.buffers.arrays import Values, namespace, to_host
from rlkit.replay.ring import RingBuffer, contiguous, where_true

_MAX_STACK_DEPTH = 32
# Smaller frames are not worth an index of their own, and smaller images are not worth compressing.
_MIN_FRAME_BYTES, _MIN_IMAGE_BYTES = 64, 1024
# Room for frames that compress worse than the first batch's, which come from the starts of episodes.
_COMPRESSION_MARGIN = 2.0
_MIN_SHARE_KEPT = 0.9


class FrameLayout(TypedDict):
    axis: int | None
    """The axis along which frames are stacked, if they are."""
    compress: bool
    frame_bytes: int
    """The expected bytes stored per step."""


def stack_axes(example: Array) -> list[int]:
    """Returns the axes along which an observation like `example` could be a stack of frames."""
    axes = (axis for axis in (0, -1) if example.ndim > 1 and 1 < example.shape[axis] <= _MAX_STACK_DEPTH)
    return [axis for axis in axes if example.nbytes >= _MIN_FRAME_BYTES * example.shape[axis]]


def is_compressible(example: Array) -> bool:
    return example.nbytes >= _MIN_IMAGE_BYTES


def layout_of(leaf: Array, continues: Array, compress: bool) -> FrameLayout | None:
    """Chooses how to store an observation leaf, from the first batch. None means storing it unchanged.

    `continues` [T, B] is true where the next row holds the step's successor.
    """
    axis = None
    for candidate in stack_axes(leaf[0, 0]):
        before, after = (_as_frames(rows[continues], candidate) for rows in (leaf[:-1], leaf[1:]))
        # An empty board or a black screen also looks like a stack. After a wrong guess, the ring grows.
        is_informative = (before != after).any() or (candidate == 0 and is_compressible(leaf[0, 0, 0]))
        if is_informative and len(after) and (after[:, :-1] == before[:, 1:]).all():
            axis = candidate
            break
    compress = compress and is_compressible(leaf[0, 0])
    if axis is None and not compress:
        return None
    frames = _as_frames(leaf[-1], axis)[:, -1]
    size = frames[0].nbytes
    if compress:
        packed = max(len(_packed(frame)) for frame in frames)
        size = min(math.ceil(_COMPRESSION_MARGIN * packed), _max_packed_size(size))
    return {"axis": axis, "compress": compress, "frame_bytes": size}


class Frames:
    """Stores the frames of one leaf. An observation becomes the indices of its frames, which only increase.

    Frames are compared to see if an observation continues a stack, so any reset or padding scheme works.
    """

    def __init__(self, example: Array, layout: FrameLayout, n_steps: int, batch_size: int) -> None:
        self._axis, self._compress = layout["axis"], layout["compress"]
        stack = _as_frames(example[None], self._axis)[0]
        self.depth, self._frame = len(stack), stack[0]
        max_bytes = _max_packed_size(self._frame.nbytes) if self._compress else self._frame.nbytes
        self._layout, self._n_steps, self._batch_bytes = layout, n_steps, self.depth * batch_size * max_bytes
        self._entry = np.zeros((), np.uint8) if self._compress else self._frame

    def nbytes(self, frame_bytes: int | None = None) -> int:
        # An episode's start adds a frame or two, and the last batches must fit whatever they hold.
        total_bytes = self._n_steps * (frame_bytes or self._layout["frame_bytes"])
        return math.ceil(1.005 * total_bytes) + 2 * self._batch_bytes

    def allocate(self, folder: Path | None, gpu: torch.device | None) -> None:
        self.ring = RingBuffer([self._entry], self.nbytes() // self._entry.nbytes, folder, gpu)

    def make_room(self, oldest: int, n_steps: int) -> None:
        """Grows the ring if the next batch could overwrite index `oldest` while too few steps are stored."""
        used = (self.ring.written - oldest) * self._entry.nbytes
        if used + self._batch_bytes > self.nbytes() and n_steps < _MIN_SHARE_KEPT * self._n_steps:
            frame_bytes = math.ceil(1.2 * max(used / n_steps, self._layout["frame_bytes"]))
            self.ring = self.ring.copy(self.nbytes(frame_bytes) // self._entry.nbytes, self.ring.gpu)
            self._layout["frame_bytes"] = frame_bytes  # the layout is saved in checkpoints

    def add(self, observations: Values, previous: Array | None) -> Array:
        """Stores observations [L, B, ...], and returns their frame indices [L, B, depth].

        `previous` holds the indices of the row before. The frames stay on their device, and only the flags
        that say which are new are copied to the host.
        """
        xp, shape = namespace(observations), observations.shape[:2]
        stacks = _as_frames(observations.reshape(-1, *observations.shape[2:]), self._axis)
        stacks = contiguous(stacks).reshape(*shape, *stacks.shape[1:])
        flat = stacks.reshape(*stacks.shape[:3], -1)
        shifted, is_new = np.zeros(shape, bool), np.zeros(flat.shape[:3], bool)
        if self.depth > 1:
            matches = [(flat[1:, :, :-1] == flat[:-1, :, 1:]).all((2, 3))]
            if previous is not None:
                earlier = self._frames(previous[:, 1:]).reshape(flat[0, :, 1:].shape)
                matches.insert(0, (flat[0, :, :-1] == earlier).all((1, 2))[None])
            shifted[int(previous is None) :] = np.concatenate(to_host(matches))
        if self.depth > 1 and not shifted.all():
            unshifted = where_true(flat, ~shifted).view(xp.uint8)
            is_new[~shifted, 1:] = to_host([(unshifted[:, 1:] != unshifted[:, :-1]).any(2)])[0]
        is_new[shifted, -1] = is_new[~shifted, 0] = True
        indices = np.zeros(is_new.shape, np.int64)
        indices[is_new] = self._store(where_true(stacks, is_new))
        for row, continues in zip(indices, shifted, strict=True):
            if previous is not None:
                row[continues, :-1] = previous[continues, 1:]
            previous = np.maximum.accumulate(row, 1, out=row)  # a repeated frame reuses the index
        return indices

    def get(self, indices: ArrayOrTensor) -> Any:
        """Returns the observations [N, ...] for frame `indices` [N, depth]."""
        frames = self._frames(indices)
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

    def _frames(self, indices: ArrayOrTensor) -> Any:
        if not self._compress:
            return self.ring.take(indices)[0]
        distinct, inverse = np.unique(indices, return_inverse=True)
        sizes = self.ring.take(distinct[:, None] + np.arange(4))[0].view("<u4")[:, 0]
        decompress, spans = lz4().decompress, zip(distinct.tolist(), sizes.tolist(), strict=True)
        unpacked = b"".join(
            decompress(self.ring.between(start + 4, start + 4 + size)[0]) for start, size in spans
        )
        frames = np.frombuffer(unpacked, self._frame.dtype).reshape(-1, *self._frame.shape)
        return frames.take(inverse.reshape(indices.shape), 0)


def _as_frames(observations: Values, axis: int | None) -> Values:
    """Views [N, ...] as [N, depth, ...]."""
    if axis is None:
        return observations[:, None]
    return namespace(observations).moveaxis(observations, -1, 1) if axis else observations


def lz4() -> ModuleType:
    return checks.extra("lz4.block", "lz4")


def _packed(frame: Array) -> bytes:
    block: bytes = lz4().compress(frame.tobytes())
    return len(block).to_bytes(4, "little") + block


def _max_packed_size(size: int) -> int:
    """Returns lz4's worst-case size for incompressible data, including the two length prefixes."""
    return size + size // 255 + 24
