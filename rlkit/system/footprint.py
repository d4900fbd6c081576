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
        if sys.platform == "win32":
            return cls(process.memory_info().rss, process.num_handles())
        return cls(process.memory_info().rss, process.num_fds())
