"""A sign of life from a group of envs, for whoever watches from another thread or process."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import NoReturn

import numpy as np

from rlkit.buffers import Array
from rlkit.errors import EnvError
from rlkit.system.signals import Watchdog

POLL_SECONDS = 0.05

Stop = Callable[[], object]
"""True once the work under way should be cut short."""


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


class Heartbeat:
    """Three int64 cells, perhaps shared: a count of beats, the env being called, and the phase."""

    BEATS, ENV, PHASE = range(3)

    def __init__(self, cells: Array | None = None) -> None:
        cells = np.zeros(3, np.int64) if cells is None else cells[:3]
        self.cells = cells.data  # a memoryview takes a write faster than an array does
        self.watch()

    def enter(self, env: int, phase: Phase) -> None:
        self.cells[self.ENV], self.cells[self.PHASE] = env, phase

    @property
    def env(self) -> int:
        return self.cells[self.ENV]

    @property
    def phase(self) -> Phase:
        return Phase(self.cells[self.PHASE])

    def watch(self) -> None:
        """Start the clock of `silent_for` again."""
        self._seen, self._seen_at, self._silence = b"", time.monotonic(), 0.0

    def silent_for(self) -> float:
        """The seconds since the cells last changed. Call it at least once a second."""
        seen, now = self.cells.tobytes(), time.monotonic()
        # A longer gap means that the watcher was itself suspended, which is no env's fault.
        self._silence = self._silence + min(now - self._seen_at, 1.0) if seen == self._seen else 0.0
        self._seen, self._seen_at = seen, now
        return self._silence


def close_seconds(timeout: float) -> float:
    """How long one env gets to close: a few seconds, or with no time-out as long as it needs."""
    return timeout if timeout == math.inf else min(timeout, 5.0)


def stuck_for(timeout: float) -> str:
    return f"stuck for over {timeout:g} s. If it is only slow, raise the sampler's timeout (--timeout)"


class WatchedHeartbeat(Heartbeat):
    def __init__(self) -> None:
        super().__init__()
        self._watchdog = Watchdog(POLL_SECONDS)

    def timed(self, timeout: float) -> AbstractContextManager[None]:
        """In this block, raise inside an env's call that takes more than `timeout` seconds."""
        patience = timeout

        def is_stuck() -> bool:
            return self.silent_for() > patience and self.phase is not Phase.IDLE

        def fail() -> NoReturn:
            nonlocal patience
            if self.phase is not Phase.CLOSE:
                raise EnvError(stuck_for(timeout))
            # Closing goes on to the other envs, and must end soon even if all of them are stuck.
            waited, patience = patience, patience / 3
            raise EnvError(
                f"it was given up on after {waited:.2g} s. With timeout=inf it would be waited for"
            )

        self.watch()
        return self._watchdog.watching(is_stuck, fail)
