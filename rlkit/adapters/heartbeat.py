"""A heartbeat from a group of envs, which another thread or process monitors to detect a stuck env."""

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
"""Returns true once the current work should stop early."""


class Phase(IntEnum):
    IDLE = 0
    CONSTRUCTOR = 1
    RESET = 2
    STEP = 3
    CLOSE = 4
    WAITING = 5
    """A worker is waiting for the action server, or the action server for a worker."""
    CAPTURE = 6
    """Possibly capturing a graph for acting, which takes seconds and is not an env's fault."""
    CALL = 7
    """A method or attribute that the user has asked for."""

    def __str__(self) -> str:
        return "its constructor" if self is Phase.CONSTRUCTOR else self.name.lower()


class Heartbeat:
    """Three int64 cells, possibly in shared memory: a count of beats, the env being called, and the phase."""

    BEATS, ENV, PHASE = range(3)

    def __init__(self, cells: Array | None = None) -> None:
        cells = np.zeros(3, np.int64) if cells is None else cells[:3]
        self.cells = cells.data  # writing to a memoryview is faster than writing to an array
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
        """Restarts the clock of `silent_for`."""
        self._snapshot, self._checked_at, self._silence = b"", time.monotonic(), 0.0

    def silent_for(self) -> float:
        """Returns the seconds since the cells last changed. Call it at least once per second."""
        snapshot, now = self.cells.tobytes(), time.monotonic()
        # A longer gap means that the monitor itself was suspended, which is not an env's fault.
        self._silence = (
            self._silence + min(now - self._checked_at, 1.0) if snapshot == self._snapshot else 0.0
        )
        self._snapshot, self._checked_at = snapshot, now
        return self._silence


def close_seconds(timeout: float) -> float:
    """Returns the time limit for closing one env: at most 5 seconds, or none if `timeout` is infinite."""
    return timeout if timeout == math.inf else min(timeout, 5.0)


def stuck_for(timeout: float) -> str:
    return f"stuck for over {timeout:g} s. If it is only slow, raise the sampler's timeout (--timeout)"


class WatchedHeartbeat(Heartbeat):
    def __init__(self) -> None:
        super().__init__()
        self._watchdog = Watchdog(POLL_SECONDS)

    def timed(self, timeout: float) -> AbstractContextManager[None]:
        """Returns a context that raises `EnvError` inside any env call that exceeds `timeout` seconds."""
        patience = timeout

        def is_stuck() -> bool:
            return self.silent_for() > patience and self.phase is not Phase.IDLE

        def fail() -> NoReturn:
            nonlocal patience
            if self.phase is not Phase.CLOSE:
                raise EnvError(stuck_for(timeout))
            # The other envs are closed next. Shorten the limit, so that closing ends soon if all are stuck.
            waited, patience = patience, patience / 3
            raise EnvError(
                f"it was given up on after {waited:.2g} s. With timeout=inf it would be waited for"
            )

        self.watch()
        return self._watchdog.watching(is_stuck, fail)
