"""Workers in processes on this machine. Pipes carry the requests, and all data stays in shared memory."""

import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import cloudpickle
import numpy as np
import torch

from rlkit.adapters.heartbeat import Heartbeat, Phase, close_seconds
from rlkit.buffers import Array, Tree, allocate, seal
from rlkit.errors import UsageError
from rlkit.system.processes import is_running, kill_tree, start_process
from rlkit.workers.supervisor import Lost, Transport
from rlkit.workers.worker import Failure, PeerLost, Worker

_NAME = "rlkit-worker"
_UNGUARDED_EXIT_CODE = 87
# How long a worker gets to leave what it is doing.
_EXIT_SECONDS = 3.0


class _Child(NamedTuple):
    process: BaseProcess
    connection: Connection
    heartbeat: Heartbeat


class ProcessTransport(Transport):
    shares_memory = True

    def __init__(self, n_workers: int, timeout: float) -> None:
        if multiprocessing.current_process().name.startswith(_NAME):
            # A new worker imports the user's script, and that has come as far as making workers again.
            os._exit(_UNGUARDED_EXIT_CODE)
        if getattr(sys.modules["__main__"], "__file__", None) == "<stdin>":
            raise UsageError(
                "Workers import your script, so it cannot come from standard input. Save it as a file."
            )
        # Each heartbeat has a cache line to itself, because it is written at every step.
        example = {"stop": False, "heartbeats": np.zeros((n_workers, 8), np.int64)}
        self._control: Tree = allocate(example, (), shared=True)
        self.children: dict[int, _Child] = {}
        self._unattached = set(range(n_workers))
        # Also runs when the transport is dropped, and at exit before multiprocessing waits for its children.
        self._finalize = multiprocessing.util.Finalize(
            self, _shut_down, (self.children, self._control.stop, close_seconds(timeout)), exitpriority=10
        )

    def start(self, index: int, worker: Worker) -> Heartbeat:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            args = theirs, worker, self._control, index, multiprocessing.get_start_method()
            process = start_process(f"{_NAME}-{index}", _serve, *args)
        self.children[index] = _Child(process, ours, Heartbeat(self._control.heartbeats[index]))
        return self.children[index].heartbeat

    def share(self, tree: Tree) -> Tree:
        shared: Tree = allocate(tree, (), shared=True)
        shared[...] = tree
        return shared

    def send(self, index: int, method: str, args: Sequence[object]) -> None:
        with suppress(ConnectionError):  # `receive` reports its death
            self.children[index].connection.send((method, args))

    def receive(self, indices: Sequence[int], seconds: float) -> dict[int, object]:
        children = {index: self.children[index] for index in indices}
        if not (ready := wait([child.connection for child in children.values()], seconds)):
            # A pipe stays open after its worker's death if a process of the env's has inherited it.
            return {
                i: _death(child.process) for i, child in children.items() if not is_running(child.process)
            }
        answers = {index: _answer(child) for index, child in children.items() if child.connection in ready}
        if self._unattached:
            self._unattached -= answers.keys()
            if not self._unattached:
                seal(self._control)
        return answers

    def set_stop(self, is_stopped: bool) -> None:
        self._control.stop[...] = is_stopped

    def kill(self, index: int) -> None:
        kill_tree(self.children[index].process)

    def close(self) -> None:
        self._finalize()


def _serve(connection: Connection, worker: Worker, control: Tree, index: int, start_method: str) -> None:
    """A worker process's main function. It answers requests until the main process closes its end."""
    torch.set_num_threads(1)
    # An env's own processes start as they would in the main process, and not as this worker did.
    multiprocessing.set_start_method(start_method, force=True)
    worker.attach(Heartbeat(control.heartbeats[index]), control.stop.item)
    with suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            try:
                method, args = pickle.loads(request)
                reply = cloudpickle.dumps(getattr(worker, method)(*args))
            except PeerLost:
                continue  # no answer, so that the error that the user sees is the peer's own
            except Exception as error:
                reply = cloudpickle.dumps(Failure.of(error))
            connection.send_bytes(reply)
    worker.close()


def _answer(child: _Child) -> object:
    try:
        return child.connection.recv()
    except (EOFError, OSError):
        return _death(child.process)


def _death(process: BaseProcess) -> Lost:
    process.join(_EXIT_SECONDS)
    code = process.exitcode
    if code == _UNGUARDED_EXIT_CODE:
        raise UsageError(
            "Each worker imports your script, and importing it starts workers again. "
            'Put the code that makes the sampler under `if __name__ == "__main__":`.'
        ) from None
    if code is None or code >= 0:
        return Lost(f"the process exited with code {code}")
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", which is how the system ends a process when memory runs out" if name == "SIGKILL" else ""
    return Lost(f"the process was killed by {name}{hint}")


def _shut_down(children: dict[int, _Child], stop: Array, patience: float) -> None:
    stop[...] = True
    for child in children.values():
        child.connection.close()  # wakes a worker that is reading, or writing an answer that no one reads
    started = time.monotonic()
    while running := [index for index, child in children.items() if is_running(child.process)]:
        for index in running:
            process, _, heartbeat = children[index]
            # Envs that are closing one after another may be saving something, so each gets its time.
            is_closing = heartbeat.silent_for() < patience and heartbeat.phase is Phase.CLOSE
            if time.monotonic() - started > _EXIT_SECONDS and not is_closing:
                kill_tree(process)
                process.join(1.0)
                del children[index]
        time.sleep(0.005)
    children.clear()
