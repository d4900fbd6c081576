"""Uploads arrays to a device in one copy, to fixed addresses that a graph can read."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.buffers import ArrayOrTensor, to_device
from rlkit.buffers.tree import dtype_on

_ALIGNMENT = 64


class Staging:
    """Holds copies of `arrays` as `tensors` on `device`. `arrays` may also contain tensors.

    `fill` overwrites the copies with new values of the same shapes.
    """

    def __init__(self, arrays: Sequence[ArrayOrTensor], device: torch.device) -> None:
        self._layout: dict[int, tuple[tuple[int, ...], np.dtype, int]] = {}
        """For each numpy array, by index: its shape, its dtype on the device and its offset in the block."""
        size = 0
        for index, array in enumerate(arrays):
            if not isinstance(array, Tensor):
                dtype = dtype_on(device, array.dtype)
                self._layout[index] = array.shape, dtype, size
                size += -(-array.size * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = [self._slot(index, array) for index, array in enumerate(arrays)]
        self._views = [tensor.numpy() for tensor in self.tensors] if device.type == "cpu" else None
        # Tensors are grouped by dtype, because each group is copied by a single GPU kernel.
        by_dtype = defaultdict(list)
        for index in (index for index in range(len(arrays)) if index not in self._layout):
            by_dtype[self.tensors[index].dtype].append(index)
        self._tensor_groups = [([self.tensors[i] for i in group], group) for group in by_dtype.values()]
        self.fill(arrays)

    def fill(self, arrays: Sequence[ArrayOrTensor]) -> None:
        if self._views is not None and not self._tensor_groups:
            for view, array in zip(self._views, arrays):  # noqa: B905
                view[...] = array
            return
        if self._layout:
            self._upload(arrays)
        for slots, indices in self._tensor_groups:
            private_apis.copy_all(slots, [arrays[index] for index in indices])  # type: ignore[misc]

    def _slot(self, index: int, array: ArrayOrTensor) -> Tensor:
        if isinstance(array, Tensor):
            return torch.empty(array.shape, dtype=array.dtype, device=self._block.device)
        shape, dtype, offset = self._layout[index]
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        # Detached, because a tracer would treat a view as the whole block. The memory is still shared.
        return self._block[offset : offset + array.size * dtype.itemsize].view(kind).view(shape).detach()

    def _upload(self, arrays: Sequence[ArrayOrTensor]) -> None:
        # A new host block each time is safe: torch reuses pinned memory only after the copy from it is done.
        host = _host_block(len(self._block), pinned=self._block.is_cuda)
        memory = host.numpy()
        for index, (shape, dtype, offset) in self._layout.items():
            np.ndarray(shape, dtype, memory, offset)[...] = arrays[index]
        self._block.copy_(host, non_blocking=self._block.is_cuda)


def uploaded(arrays: Sequence[ArrayOrTensor], device: torch.device) -> list[Tensor]:
    """Returns `arrays` as tensors on `device`. Data that is already there is not copied."""
    to_upload = [array for array in arrays if not isinstance(array, Tensor)] if device.type != "cpu" else []
    staged = iter(Staging(to_upload, device).tensors if to_upload else ())
    return [next(staged) if to_upload and not isinstance(x, Tensor) else to_device(x, device) for x in arrays]


def _host_block(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError:  # some systems limit pinned memory, and the copy also works without it
        return torch.empty(size, dtype=torch.uint8)
