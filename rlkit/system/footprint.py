"""What this process holds."""

import sys
from typing import NamedTuple

import psutil


class Footprint(NamedTuple):
    memory: int
    """Resident, in bytes."""
    open_files: int
    """Sockets and pipes count too."""

    @classmethod
    def now(cls) -> "Footprint":
        process = psutil.Process()
        open_files = process.num_handles() if sys.platform == "win32" else process.num_fds()
        return cls(process.memory_info().rss, open_files)
