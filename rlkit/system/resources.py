"""The cores and memory available to this process, and control of torch's and Python's use of them."""

import gc
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from rlkit import distributed
from rlkit.system import cgroups, uses_linux_apis
from rlkit.system.shared_block import NAMED_BLOCKS


def usable_cores() -> int:
    """Returns the cores per local rank, from the CPU affinity or the cgroup quota, whichever is lower."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores, math.floor(cgroups.cpu_quota() or cores)) // distributed.local_world_size())


def free_memory(shared: bool = False) -> dict[str, int]:
    """Returns the free bytes under each limit that applies, by the limit's name. The minimum counts."""
    free = {"RAM": psutil.virtual_memory().available}
    under_cgroup = cgroups.free_bytes()
    # cgroup v1 spells "no limit" as a number near 2**63.
    if under_cgroup is not None and under_cgroup < 2**60:
        free["cgroup limit"] = under_cgroup
    if sys.platform == "linux":
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            free["address space (ulimit -v)"] = max(0, address_space - process.memory_info().vms)
    if shared and not uses_linux_apis() and NAMED_BLOCKS.is_dir():
        free[f"shared memory ({NAMED_BLOCKS})"] = shutil.disk_usage(NAMED_BLOCKS).free
    return free


def is_in_memory(folder: Path) -> bool:
    """Returns whether files in `folder` use RAM (tmpfs), as /tmp does on many Linux systems."""
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    kinds = (mounts[path] for path in (folder, *folder.parents) if path in mounts)
    return next(kinds, None) == "tmpfs"


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks. Otherwise page faults take a fifth of a CNN's gradient step.

    glibc returns a block to the system if it is larger than any block freed so far. This raises that
    threshold to almost its maximum of 32 MiB.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)


@contextmanager
def torch_threads(most: int) -> Iterator[None]:
    """Limit the number of torch threads in this block, and restore the caller's setting afterwards."""
    previous = torch.get_num_threads()
    torch.set_num_threads(min(most, previous))
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def float32_by_default() -> Iterator[None]:
    """Make float32 torch's default dtype in this block, because some simulators change it to float64."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which takes a quarter of the time in code that creates many objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Footprint(NamedTuple):
    memory: int
    """Resident memory, in bytes."""
    open_files: int
    """Sockets and pipes count too."""

    @classmethod
    def now(cls) -> "Footprint":
        process = psutil.Process()
        if sys.platform == "win32":
            return cls(process.memory_info().rss, process.num_handles())
        return cls(process.memory_info().rss, process.num_fds())
