"""The threads that share the kernel's tasks."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
        self._pool = ThreadPoolExecutor(threads, "rlkit-kernel")
        self._helpers: dict[int, Future[None]] = {}

    def prepare(self, tasks: Sequence[Sequence[Step]], scratch: Tensor) -> Callable[[], None]:
        """The steps are written for the first row of `scratch`, which has one for each thread."""
        steps, start, size = (
            np.array([step for task in tasks for step in task], np.int64),
            scratch.data_ptr(),
            scratch[0].nbytes,
        )
        is_address = np.isin(Step._fields, ("a", "b", "c", "y"))
        is_scratch = is_address & (start <= steps) & (steps < start + size)
        tables = np.stack([steps + is_scratch * thread * size for thread in range(self._threads)])
        bounds = np.cumsum([0, *map(len, tasks)])[:, None] * tables.strides[1]
        bounds = bounds + [table.ctypes.data for table in tables]
        spans = np.stack([bounds[:-1], bounds[1:]], -1)
        lead = functools.partial(self._kernel.lead, *self._arguments, spans.ctypes.data, len(tasks))
        return functools.partial(self._run, lead, range(1, min(self._threads, len(tasks))), (tables, spans))

    def _run(self, lead: Callable[[], None], helpers: range, _kept_alive: Any) -> None:
        with self._lock:
            for number in helpers:
                if number not in self._helpers or self._helpers[number].done():
                    self._helpers[number] = self._pool.submit(self._kernel.assist, *self._arguments, number)
            lead()


_shared = functools.cache(Team)


def team(threads: int, lanes: int) -> Team:
    """Graphs share their helpers, or those of each would wait for work on the same cores."""
    return _shared(threads, lanes) if threads > 1 else Team(threads, lanes)


def _pause() -> int | None:
    function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value
