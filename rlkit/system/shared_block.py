"""A block of bytes that several processes map, or that lies on a disk."""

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

    `np.asarray(block)` views it. It stays mapped for as long as any view lives, so there is no
    `close` that could leave one dangling. Sent through `multiprocessing`, it is mapped, not copied.
    """

    def __init__(self, size: int, handle: Any = None) -> None:
        """Make a block, or with a `handle` from `__reduce__` map another process's."""
        self.size = size
        self._has_tried_pinning = False
        self._named: SharedMemory | None = None
        self._unlink: weakref.finalize[[], SharedBlock] | None = None
        if handle is None and not uses_linux_apis():
            start_resource_tracker()
            self._named = SharedMemory(create=True, size=size)
            self._unlink = weakref.finalize(self, self._named.unlink)
            if sys.platform == "linux":
                # Without this, a /dev/shm that fills up gives SIGBUS at some later write.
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
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}

    def seal(self) -> None:
        """Drop the name once every process has mapped the block, so that no crash can leak it."""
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
            # CUDA keeps the error for the check after the next kernel, and torch has no call to clear it.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            warn(
                f"{self.size / 1e6:,.0f} MB of shared memory could not be pinned ({error}), so copies to the "
                "GPU are slower. Some systems cap pinned memory, as WSL2 does: try fewer envs or rows."
            )
        else:
            weakref.finalize(self, _unpin, device, self.address, self._named or self._map).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBlock, (self.size, self._named.name if self._named else reduction.DupFd(self._fd))


def disk_block(size: int, folder: Path) -> mmap.mmap:
    """Zeros in a file that has no name, and so is gone with the process however that ends."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # The space is taken now, since a disk that is full at a later write gives SIGBUS.
        if sys.platform == "linux" and uses_linux_apis():
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(2**24, size - start)) for start in range(0, size, 2**24))
            file.flush()
        return mmap.mmap(file.fileno(), size)


def _unpin(device: torch.device, address: int, mapping: object) -> None:
    """Holding `mapping` keeps the block mapped until CUDA has let go of it."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)
