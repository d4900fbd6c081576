"""Getting arrays onto a device in one upload, at addresses that a graph can count on."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.buffers import Array, to_device
from rlkit.buffers.tree import dtype_on

_ALIGNMENT = 64


class Staging:
    """`tensors` on `device` with the values of `arrays`, among which there may be tensors.

    `fill` gives them new values in the same shapes.
    """

    def __init__(self, arrays: Sequence[Array | Tensor], device: torch.device) -> None:
        self._layout: dict[int, tuple[tuple[int, ...], np.dtype, int]] = {}
        """For each array, by its place: its shape, its dtype on the device, and its offset in the block."""
        size = 0
        for place, array in enumerate(arrays):
            if not isinstance(array, Tensor):
                dtype = dtype_on(device, array.dtype)
                self._layout[place] = array.shape, dtype, size
                size += -(-array.size * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = [self._slot(place, array) for place, array in enumerate(arrays)]
        self._views = [tensor.numpy() for tensor in self.tensors] if device.type == "cpu" else None
        # Those of one dtype take one kernel.
        by_dtype = defaultdict(list)
        for place in (place for place in range(len(arrays)) if place not in self._layout):
            by_dtype[self.tensors[place].dtype].append(place)
        self._of_tensors = [([self.tensors[place] for place in own], own) for own in by_dtype.values()]
        self.fill(arrays)

    def fill(self, arrays: Sequence[Array | Tensor]) -> None:
        if self._views is not None and not self._of_tensors:
            for view, array in zip(self._views, arrays):  # noqa: B905
                view[...] = array
            return
        if self._layout:
            self._upload(arrays)
        for slots, places in self._of_tensors:
            private_apis.copy_all(slots, [arrays[place] for place in places])  # type: ignore[misc]

    def _slot(self, place: int, array: Array | Tensor) -> Tensor:
        if isinstance(array, Tensor):
            return torch.empty(array.shape, dtype=array.dtype, device=self._block.device)
        shape, dtype, offset = self._layout[place]
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        # A tensor of its own on the block's memory. To a tracer, a view would stand for the whole block.
        return self._block[offset : offset + array.size * dtype.itemsize].view(kind).view(shape).detach()

    def _upload(self, arrays: Sequence[Array | Tensor]) -> None:
        # A new one each time. torch hands pinned memory out again only once the copy from it is done.
        host = _host_block(len(self._block), pinned=self._block.is_cuda)
        memory = host.numpy()
        for place, (shape, dtype, offset) in self._layout.items():
            np.ndarray(shape, dtype, memory, offset)[...] = arrays[place]
        self._block.copy_(host, non_blocking=self._block.is_cuda)


def uploaded(arrays: Sequence[Array | Tensor], device: torch.device) -> list[Tensor]:
    """As tensors on `device`, with no copy of what is there already."""
    far = [array for array in arrays if not isinstance(array, Tensor)] if device.type != "cpu" else []
    staged = iter(Staging(far, device).tensors if far else ())
    return [next(staged) if far and not isinstance(x, Tensor) else to_device(x, device) for x in arrays]


def _host_block(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError:  # some systems cap pinned memory, and a copy works without
        return torch.empty(size, dtype=torch.uint8)
