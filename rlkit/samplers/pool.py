"""The main process's hold on its workers. Every wait notices one that is dead or stuck."""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from rlkit.adapters import EnvSource
from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse, close_seconds, stuck_for
from rlkit.buffers import seal
from rlkit.errors import EnvError, RlkitError, UsageError, WorkerError
from rlkit.samplers.chooser import Stop
from rlkit.samplers.pickling import pickled_source
from rlkit.samplers.shared_agent import shared_copy
from rlkit.samplers.worker import Failure, Role, serve
from rlkit.system.processes import is_running, kill_tree, start_process

_NAME = "rlkit-worker"
_UNGUARDED_EXIT_CODE = 87
# Importing torch and the user's modules is no env's doing, so a short time-out does not apply to it.
LEAST_IMPORT_SECONDS = 120.0
# How long a worker gets to leave what it is doing.
_EXIT_SECONDS = 3.0


@dataclass
class _Handle:
    index: int
    name: str
    process: BaseProcess
    connection: Connection
    pulse: Pulse


class WorkerPool:
    """A process for each role. They get one request at a time."""

    def __init__(self, source: EnvSource, roles: Sequence[Role], timeout: float) -> None:
        if multiprocessing.current_process().name.startswith(_NAME):
            # A new worker imports the user's script, and that has come as far as making workers again.
            os._exit(_UNGUARDED_EXIT_CODE)
        if getattr(sys.modules["__main__"], "__file__", None) == "<stdin>":
            raise UsageError(
                "Workers import your script, so it cannot come from standard input. Save it as a file."
            )
        self._env_name, self._timeout = source.name, timeout
        # A pulse has a cache line to itself, since it is written at every step.
        pulses = np.zeros((len(roles), 8), np.int64)
        self._control = shared_copy({"source": pickled_source(source), "stop": False, "pulses": pulses})
        self._handles: list[_Handle] = []
        # Also runs when the pool is dropped, and at exit before multiprocessing waits for its children.
        self.close = multiprocessing.util.Finalize(
            self, _shut_down, (self._handles, self._control.stop, close_seconds(timeout)), exitpriority=10
        )
        start_method = multiprocessing.get_start_method()
        try:
            for index, role in enumerate(roles):
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    process = start_process(f"{_NAME}-{index}", serve, theirs, role, index, start_method)
                pulse = Pulse(self._control.pulses[index, :3])
                self._handles.append(_Handle(index, str(role), process, ours, pulse))
            self.call("attach", self._control, may_import=True)
            seal(self._control)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any, stop: Stop | None = None, **options: Any) -> list[Any]:
        """`send`, then `wait`."""
        self.send(method, *args, stop=stop, **options)
        return self.wait(stop)

    def send(
        self,
        method: str,
        *args: Any,
        to: Iterable[int] | None = None,
        stop: Stop | None = None,
        may_import: bool = False,
    ) -> None:
        """Ask the roles at the indices `to`, or all, to run a method."""
        self._patience = max(self._timeout, LEAST_IMPORT_SECONDS) if may_import else self._timeout
        self._asked = list(self._handles) if to is None else [self._handles[index] for index in to]
        self._answers: dict[int, Any] = {}
        self._control.stop[...] = bool(stop and stop())
        for handle in self._asked:
            handle.pulse.watch()
            with suppress(ConnectionError):  # `poll` reports its death
                handle.connection.send((method, args))

    def wait(self, stop: Stop | None = None) -> list[Any]:
        """The answers to the last `send`, in order. Once `stop()` is true the workers are told."""
        while len(self._answers) < len(self._asked):
            self.poll(stop, POLL_SECONDS)
        return [self._answers[handle.index] for handle in self._asked]

    def poll(self, stop: Stop | None, seconds: float = 0.0) -> None:
        """Take in the answers that have come. Raises for a worker that has failed, died or got stuck."""
        if stop and stop():
            self._control.stop[...] = True
        busy = [handle for handle in self._asked if handle.index not in self._answers]
        ready = wait([handle.connection for handle in busy], seconds)
        for handle in busy:
            if handle.connection in ready:
                self._answers[handle.index] = self._receive(handle)
        if ready:
            return
        for handle in busy:
            if not is_running(handle.process):
                raise self._death(handle)
        still = [
            handle for handle in busy if handle.pulse.still_for() > patience_of(handle.pulse, self._patience)
        ]
        # One that waits for another is not to blame, unless all of them wait.
        blamed = [handle for handle in still if handle.pulse.place[1] is not Phase.WAITING]
        if blamed or (still and len(still) == len(busy)):
            stuck = (blamed or still)[0]
            kill_tree(stuck.process)
            raise self._failure(stuck, stuck_for(self._patience))

    def _receive(self, handle: _Handle) -> Any:
        try:
            answer = handle.connection.recv()
        except (EOFError, OSError):
            raise self._death(handle) from None
        if isinstance(answer, Failure):
            answer.raise_from(handle.name)
        return answer

    def _death(self, handle: _Handle) -> RlkitError:
        handle.process.join(_EXIT_SECONDS)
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
        if phase in (Phase.IDLE, Phase.WAITING, Phase.CAPTURE):
            return WorkerError(f"{handle.name} failed outside any env: {reason}")
        return EnvError(f"env {env} ({self._env_name}) failed in {phase!s}, in {handle.name}: {reason}")


def patience_of(pulse: Pulse, timeout: float) -> float:
    return max(timeout, LEAST_IMPORT_SECONDS) if pulse.place[1] is Phase.CAPTURE else timeout


def _shut_down(handles: list[_Handle], stop: Any, patience: float) -> None:
    stop[...] = True
    for handle in handles:
        handle.connection.close()  # which wakes a worker that is reading, or writing what no one reads
    started = time.monotonic()
    while running := [handle for handle in handles if is_running(handle.process)]:
        for handle in running:
            # Envs that are closing one after another may be saving something, so each gets its time.
            is_closing = handle.pulse.still_for() < patience and handle.pulse.place[1] is Phase.CLOSE
            if time.monotonic() - started > _EXIT_SECONDS and not is_closing:
                kill_tree(handle.process)
                handle.process.join(1.0)
                handles.remove(handle)
        time.sleep(0.005)
    handles.clear()
