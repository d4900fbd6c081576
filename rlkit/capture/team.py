"""The threads that share the kernel's tasks."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from rlkit.capture.kernel import Board, kernel
from rlkit.capture.step import Step


class Team:
    """The caller works too, and waits only for tasks that a helper has begun. So a busy core costs little."""

    def __init__(self, threads: int, lanes: int) -> None:
        self._threads, self._kernel = threads, kernel(lanes)
        self._board, self._lock = np.zeros(len(Board._fields), np.int64), threading.Lock()
        self._arguments = self._board.ctypes.data, threads, _pause()
        # A pool for each, so that two can never work in the same scratch space.
        self._pools = {number: ThreadPoolExecutor(1, "rlkit kernel") for number in range(1, threads)}
        self._helpers: dict[int, Future[None]] = {}

    def prepare(self, tasks: Sequence[Sequence[Step]], scratch: Tensor) -> Callable[[], None]:
        """The steps are written for the first row of `scratch`, which has one for each thread."""
        steps = np.array([step for task in tasks for step in task], np.int64)
        start, size = scratch.data_ptr(), scratch[0].nbytes
        is_scratch = np.isin(Step._fields, ("a", "b", "c", "y")) & (start <= steps) & (steps < start + size)
        tables = [steps + is_scratch * thread * size for thread in range(self._threads)]
        offsets = np.cumsum([0, *map(len, tasks)]) * steps[0].nbytes
        bounds = np.add.outer(offsets, [table.ctypes.data for table in tables])
        spans = np.stack([bounds[:-1], bounds[1:]], -1)
        lead = functools.partial(self._kernel.lead, *self._arguments, spans.ctypes.data, len(tasks))
        return functools.partial(self._run, lead, range(1, min(self._threads, len(tasks))), (tables, spans))

    def _run(self, lead: Callable[[], None], helpers: range, _kept_alive: Any) -> None:
        with self._lock:
            for number in helpers:
                if number not in self._helpers or self._helpers[number].done():
                    self._wake(number)
            lead()

    def _wake(self, number: int) -> None:
        with suppress(RuntimeError):  # once the main thread has ended, pools take no more work
            self._helpers[number] = self._pools[number].submit(self._kernel.assist, *self._arguments, number)


_shared = functools.cache(Team)


def team(threads: int, lanes: int) -> Team:
    """Graphs share their helpers, or those of each would wait for work on the same cores."""
    return _shared(threads, lanes) if threads > 1 else Team(threads, lanes)


def _pause() -> int | None:
    function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value
