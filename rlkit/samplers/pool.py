"""The main process's hold on its workers. Every wait notices one that is dead or stuck."""

import itertools
import multiprocessing
import multiprocessing.util
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from rlkit.adapters import EnvSource
from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse, stuck_for
from rlkit.buffers import seal
from rlkit.errors import EnvError, RlkitError, UsageError, WorkerError
from rlkit.samplers.base import CLOSE_SECONDS
from rlkit.samplers.shared_agent import pickled, shared_copy
from rlkit.samplers.worker import Failure, serve
from rlkit.system.processes import kill_tree, start_process

_NAME = "rlkit-worker"
_UNGUARDED_EXIT_CODE = 87
# Importing torch and the user's modules is no env's doing, so a short time-out does not apply to it.
_LEAST_IMPORT_SECONDS = 120.0


class WorkerTraceback(Exception):
    """Stands as the cause of an error, to show where in the worker it was raised."""


@dataclass
class _Handle:
    index: int
    columns: range
    process: BaseProcess
    connection: Connection
    pulse: Pulse

    def __str__(self) -> str:
        first, last = self.columns[0], self.columns[-1]
        return f"worker {self.index} ({f'env {first}' if first == last else f'envs {first} to {last}'})"


class WorkerPool:
    """Workers that each own a run of adjacent columns."""

    def __init__(self, source: EnvSource, n_envs: int, workers: int, seed: int, timeout: float) -> None:
        if multiprocessing.current_process().name.startswith(_NAME):
            # A new worker imports the user's script, and that has come as far as making workers again.
            os._exit(_UNGUARDED_EXIT_CODE)
        self._env_name, self._timeout = source.name, timeout
        # A pulse has a cache line to itself, since it is written at every step.
        pulses = np.zeros((workers, 8), np.int64)
        self._control = shared_copy(
            {"source": pickled("The env's factory", source), "stop": False, "pulses": pulses}
        )
        self._handles: list[_Handle] = []
        # Also runs when the pool is dropped, and at exit before multiprocessing waits for its children.
        self.close = multiprocessing.util.Finalize(
            self, _shut_down, (self._handles, self._control.stop), exitpriority=10
        )
        try:
            edges = [n_envs * i // workers for i in range(workers + 1)]
            for index, columns in enumerate(itertools.starmap(range, itertools.pairwise(edges))):
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    process = start_process(f"{_NAME}-{index}", serve, theirs, index, columns, seed)
                self._handles.append(
                    _Handle(index, columns, process, ours, Pulse(self._control.pulses[index, :3]))
                )
            self.call("attach", self._control, may_import=True)
            seal(self._control)
        except BaseException:
            self.close()
            raise

    def call(
        self, method: str, *args: Any, stop: Callable[[], object] | None = None, may_import: bool = False
    ) -> list[Any]:
        """Call a method of `Worker` in all workers, and give their answers in order."""
        timeout = max(self._timeout, _LEAST_IMPORT_SECONDS) if may_import else self._timeout
        self._control.stop[...] = bool(stop and stop())
        for handle in self._handles:
            handle.pulse.watch()
            with suppress(ConnectionError):  # the wait below reports its death
                handle.connection.send((method, args))
        answers: dict[int, Any] = {}
        while waiting := [handle for handle in self._handles if handle.index not in answers]:
            ready = wait([handle.connection for handle in waiting], POLL_SECONDS)
            if stop and stop():
                self._control.stop[...] = True
            for handle in waiting:
                if handle.connection in ready:
                    answers[handle.index] = self._receive(handle)
                elif not handle.process.is_alive():
                    raise self._death(handle)
                elif handle.pulse.still_for() > timeout:
                    kill_tree(handle.process)
                    raise self._failure(handle, stuck_for(timeout))
        return [answers[handle.index] for handle in self._handles]

    def _receive(self, handle: _Handle) -> Any:
        try:
            answer = handle.connection.recv()
        except (EOFError, OSError):
            raise self._death(handle) from None
        if isinstance(answer, Failure):
            error = answer.kind(answer.message) if answer.kind else WorkerError(f"{handle}: {answer.message}")
            raise error from WorkerTraceback(f"in {handle}\n{answer.traceback}")
        return answer

    def _death(self, handle: _Handle) -> RlkitError:
        handle.process.join(CLOSE_SECONDS)
        code = handle.process.exitcode
        if code == _UNGUARDED_EXIT_CODE:
            return UsageError(
                "Each worker imports your script, and importing it starts workers again. "
                'Put the code that makes the sampler under `if __name__ == "__main__":`.'
            )
        if code is None or code >= 0:
            return self._failure(handle, f"the process exited with code {code}")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", which is how the system ends a process when memory runs out" if name == "SIGKILL" else ""
        return self._failure(handle, f"the process was killed by {name}{hint}")

    def _failure(self, handle: _Handle, reason: str) -> RlkitError:
        env, phase = handle.pulse.place
        if phase is Phase.IDLE:
            return WorkerError(f"{handle} failed outside any env: {reason}")
        return EnvError(f"env {env} ({self._env_name}) failed in {phase!s}, in {handle}: {reason}")


def _shut_down(handles: list[_Handle], stop: Any) -> None:
    stop[...] = True
    for handle in handles:
        handle.connection.close()  # which wakes a worker that is reading, or writing what no one reads
    started = time.monotonic()
    while running := [handle for handle in handles if handle.process.is_alive()]:
        for handle in running:
            # Envs that are closing one after another may be saving something, so each gets its time.
            is_closing = handle.pulse.still_for() < CLOSE_SECONDS and handle.pulse.place[1] is Phase.CLOSE
            if time.monotonic() - started > CLOSE_SECONDS and not is_closing:
                kill_tree(handle.process)
                handle.process.join(1.0)
                handles.remove(handle)
        wait([handle.process.sentinel for handle in running], POLL_SECONDS)
    handles.clear()
