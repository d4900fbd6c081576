"""The threads that run the kernel's tasks."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

import numpy as np
from torch import Tensor

from rlkit.capture.kernel import TaskQueue, kernel
from rlkit.capture.step import Step


class ThreadPool:
    """Thread 0 is the caller, and the rest are workers.

    The caller runs tasks too, and waits only for tasks that a worker has started, so a worker without a core
    delays nothing. This is not a `ThreadPoolExecutor`, because Ctrl-C inside one can leave its locks held.
    """

    def __init__(self, threads: int, lanes: int) -> None:
        self._threads, self._kernel = threads, kernel(lanes)
        self._queue = np.zeros(len(TaskQueue._fields), np.int64)
        self._arguments = self._queue.ctypes.data, threads, _sched_yield()
        self.reset()

    def reset(self) -> None:
        """Clears workers and tasks. After a fork, the child has no workers and the lock may be held."""
        self._queue[:], self._lock = 0, threading.Lock()
        self._wakeups: dict[int, SimpleQueue[None]] = {}
        self._polling: set[int] = set()

    def prepare(self, tasks: Sequence[Sequence[Step[int]]], scratch: Tensor) -> Callable[[], None]:
        """Returns a function that runs `tasks`. The caller must keep the steps' tensors alive.

        `scratch` has one row per thread. The steps point into row 0, and each thread gets a copy of the
        steps that points into its own row.
        """
        steps = np.array([step for task in tasks for step in task], np.int64)
        start, size = scratch.data_ptr(), scratch[0].nbytes
        is_scratch = np.isin(Step._fields, ("a", "b", "c", "y")) & (start <= steps) & (steps < start + size)
        tables = [steps + is_scratch * thread * size for thread in range(self._threads)]
        offsets = np.cumsum([0, *map(len, tasks)]) * steps[0].nbytes
        bounds = np.add.outer(offsets, [table.ctypes.data for table in tables])
        spans = np.stack([bounds[:-1], bounds[1:]], -1)
        run_tasks = functools.partial(self._kernel.run_tasks, *self._arguments, spans.ctypes.data, len(tasks))
        workers = range(1, min(self._threads, len(tasks)))
        return functools.partial(self._run, run_tasks, workers, (tables, spans))

    def _run(self, run_tasks: Callable[[], None], workers: range, _kept_alive: object) -> None:
        with self._lock:
            for number in workers:
                if number not in self._polling:
                    self._wake(number)
            run_tasks()

    def _wake(self, number: int) -> None:
        if number not in self._wakeups:
            self._wakeups[number] = SimpleQueue()
            with suppress(RuntimeError):  # if the system refuses a thread, the others do its share
                threading.Thread(target=self._work, args=(number,), name="rlkit kernel", daemon=True).start()
        if self._wakeups[number].empty():
            self._wakeups[number].put(None)

    def _work(self, number: int) -> None:
        while True:
            self._wakeups[number].get()
            self._polling.add(number)
            self._kernel.worker_loop(*self._arguments, number)
            self._polling.remove(number)


def thread_pool(threads: int, lanes: int) -> ThreadPool:
    """Graphs share one pool. With a pool per graph, idle workers would compete for the same cores."""
    return _shared_pool(threads, lanes) if threads > 1 else ThreadPool(threads, lanes)


@functools.cache
def _shared_pool(threads: int, lanes: int) -> ThreadPool:
    pool = ThreadPool(threads, lanes)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=pool.reset)
    return pool


def _sched_yield() -> int | None:
    """The address of the C function that offers this core to another thread."""
    function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value
