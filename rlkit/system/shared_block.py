"""Blocks of bytes that are shared between processes or backed by a file on disk."""

import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit.errors import warn
from rlkit.system import uses_linux_apis
from rlkit.system.processes import start_resource_tracker

NAMED_BLOCKS = Path("/dev/shm")


class SharedBlock:
    """Zeroed shared memory: a memfd on Linux, named shared memory elsewhere.

    `np.asarray(block)` returns a view. The block stays mapped while any view is alive, and has no `close`
    that could leave a view dangling. Sending it through `multiprocessing` maps it instead of copying it.
    """

    def __init__(self, size: int, handle: Any = None) -> None:
        """Create a block, or map another process's block given the `handle` from its `__reduce__`."""
        self.size = size
        self._has_tried_pinning = False
        self._named: SharedMemory | None = None
        self._unlink: weakref.finalize[[], SharedBlock] | None = None
        if handle is None and not uses_linux_apis():
            start_resource_tracker()
            self._named = SharedMemory(create=True, size=size)
            self._unlink = weakref.finalize(self, self._named.unlink)
            if sys.platform == "linux":
                # Reserve the space now. Otherwise a full /dev/shm causes SIGBUS on a later write.
                with open(NAMED_BLOCKS / self._named.name, "r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, size)
        elif isinstance(handle, str):
            self._named = SharedMemory(handle)
        elif sys.platform == "linux":
            # A memfd has no name to leak, and the size of /dev/shm does not bound it.
            self._fd = handle.detach() if handle else os.memfd_create("rlkit")
            weakref.finalize(self, os.close, self._fd)
            if handle is None:
                os.posix_fallocate(self._fd, 0, size)
        memory: Any = self._named.buf if self._named else mmap.mmap(self._fd, size)
        self._map = memory
        self.address = np.frombuffer(memory, np.uint8).ctypes.data

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}

    def seal(self) -> None:
        """Unlink the name once every process has mapped the block, so that a crash cannot leak it."""
        if self._unlink:
            self._unlink()

    def pin(self, device: torch.device) -> None:
        """Register the block with CUDA in place. `Tensor.pin_memory` would make a private copy."""
        if self._has_tried_pinning:
            return
        self._has_tried_pinning, portable = True, 1  # pinned for every device
        try:
            with torch.cuda.device(device):
                torch.cuda.check_error(
                    torch.cuda.cudart().cudaHostRegister(self.address, self.size, portable)
                )
        except RuntimeError as error:
            # CUDA would report the error again after the next kernel. torch has no call to clear it, so run a
            # throwaway kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            warn(
                f"{self.size / 1e6:,.0f} MB of shared memory could not be pinned ({error}), so copies to the "
                "GPU are slower. Some systems cap pinned memory, as WSL2 does: try fewer envs or rows."
            )
        else:
            weakref.finalize(self, _unpin, device, self.address, self._named or self._map).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return SharedBlock, (self.size, self._named.name if self._named else reduction.DupFd(self._fd))


def disk_block(size: int, folder: Path) -> mmap.mmap:
    """Returns zeroed memory backed by an unnamed file, which disappears however the process ends."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # Reserve the space now. Otherwise a full disk causes SIGBUS on a later write.
        if sys.platform == "linux" and uses_linux_apis():
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(2**24, size - start)) for start in range(0, size, 2**24))
            file.flush()
        return mmap.mmap(file.fileno(), size)


def _unpin(device: torch.device, address: int, mapping: object) -> None:
    """The `mapping` argument keeps the block mapped until CUDA has unregistered it."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)
