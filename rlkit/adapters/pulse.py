"""A sign of life from a group of envs, for whoever watches from another thread or process."""

import math
import time
from enum import IntEnum

import numpy as np

from rlkit.buffers import Array

POLL_SECONDS = 0.05


class Phase(IntEnum):
    IDLE = 0
    CONSTRUCTOR = 1
    RESET = 2
    STEP = 3
    CLOSE = 4
    WAITING = 5
    """For the other side of the link between a worker and the action server."""
    CAPTURE = 6
    """Perhaps building a graph to act with, which takes seconds and is no env's doing."""

    def __str__(self) -> str:
        return "its constructor" if self is Phase.CONSTRUCTOR else self.name.lower()


class Pulse:
    """Three int64 cells, perhaps shared: a count of rows, the env being called, and the call."""

    ROWS, ENV, PHASE = range(3)

    def __init__(self, cells: Array | None = None) -> None:
        cells = np.zeros(3, np.int64) if cells is None else cells
        self.cells = cells.data  # a memoryview takes a write faster than an array does
        self.watch()

    def enter(self, env: int, phase: Phase) -> None:
        self.cells[self.ENV], self.cells[self.PHASE] = env, phase

    @property
    def place(self) -> tuple[int, Phase]:
        return self.cells[self.ENV], Phase(self.cells[self.PHASE])

    def watch(self) -> None:
        """Start the clock of `still_for` again."""
        self._seen, self._seen_at, self._still = b"", time.monotonic(), 0.0

    def still_for(self) -> float:
        """The seconds since the cells last changed. Call it at least once a second."""
        seen, now = self.cells.tobytes(), time.monotonic()
        # A longer gap means that the watcher was itself suspended, which is no env's fault.
        self._still = self._still + min(now - self._seen_at, 1.0) if seen == self._seen else 0.0
        self._seen, self._seen_at = seen, now
        return self._still


def close_seconds(timeout: float) -> float:
    """How long one env gets to close: a few seconds, or with no time-out as long as it needs."""
    return timeout if timeout == math.inf else min(timeout, 5.0)


def stuck_for(timeout: float) -> str:
    return f"stuck for over {timeout:g} s. If it is only slow, raise the sampler's timeout (--timeout)"
