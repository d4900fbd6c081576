"""What runs in a worker process: one collector, and the requests that it answers."""

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from rlkit.adapters import EnvSpec
from rlkit.adapters.pulse import Pulse
from rlkit.buffers import Episode, Tree
from rlkit.errors import RlkitError
from rlkit.samplers.collector import Collector
from rlkit.samplers.shared_agent import SharedAgent


@dataclass
class Failure:
    """An exception in a form that always survives the trip to the main process."""

    kind: type[RlkitError] | None
    message: str
    traceback: str


class Worker:
    """The main process calls these methods by name. Data stays in shared memory."""

    def __init__(self, index: int, columns: range, seed: int) -> None:
        self._index, self._columns, self._seed = index, columns, seed
        self._collector: Collector | None = None

    def attach(self, control: Tree) -> None:
        source = pickle.loads(control.source.data)
        self._stop = control.stop.item
        self._collector = Collector(source, self._columns, self._seed, Pulse(control.pulses[self._index, :3]))

    def probe(self) -> EnvSpec:
        assert self._collector
        return self._collector.probe()

    def start(self, buffer: Tree, spec: EnvSpec) -> None:
        assert self._collector
        self._collector.start(buffer, spec)

    def load_agent(self, tree: Tree) -> None:
        self._agent = SharedAgent.load(tree)

    def collect(self) -> list[Episode]:
        assert self._collector
        return self._collector.collect(self._agent, self._stop)

    def close(self) -> None:
        if self._collector:
            self._collector.close()


def serve(connection: Connection, *worker_args: Any) -> None:
    """Answer requests until the main process closes its end."""
    torch.set_num_threads(1)
    worker = Worker(*worker_args)
    with suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            try:
                method, args = pickle.loads(request)
                reply = cloudpickle.dumps(getattr(worker, method)(*args))
            except Exception as error:
                kind = type(error) if isinstance(error, RlkitError) else None
                message = str(error) if kind else f"{type(error).__name__}: {error}"
                reply = cloudpickle.dumps(Failure(kind, message, traceback.format_exc()))
            connection.send_bytes(reply)
    worker.close()
