"""What runs in a worker process: its role, and the loop that answers the main process."""

import copy
import multiprocessing
import pickle
import socket
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle
import torch

from rlkit.adapters import EnvSpec
from rlkit.adapters.pulse import Pulse
from rlkit.buffers import Tree
from rlkit.errors import RlkitError, WorkerError, describe
from rlkit.samplers.action_server import ActionServer, Links, PeerLost, ServerLink
from rlkit.samplers.chooser import Chooser
from rlkit.samplers.collector import Collector, Report
from rlkit.samplers.shared_agent import SharedAgent, tensors_of


class WorkerTraceback(Exception):
    """Stands as the cause of an error, to show where in the worker it was raised."""


@dataclass
class Failure:
    """An exception in a form that always survives the trip to the main process."""

    kind: type[RlkitError] | None
    message: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(
            type(error) if isinstance(error, RlkitError) else None, describe(error), traceback.format_exc()
        )

    def raise_from(self, worker: str) -> NoReturn:
        error = self.kind(self.message) if self.kind else WorkerError(f"{worker}: {self.message}")
        raise error from WorkerTraceback(f"in {worker}\n{self.traceback}")


class Role(ABC):
    """The main process calls these methods by name. Data stays in shared memory."""

    index: int

    def attach(self, control: Tree) -> None:
        self._stop, self._pulse = control.stop.item, Pulse(control.pulses[self.index, :3])

    @abstractmethod
    def close(self) -> None: ...


class SamplingRole(Role):
    _parts: list[Any]

    @abstractmethod
    def start(self, buffers: list[Tree], spec: EnvSpec) -> None: ...

    def load_agent(self, tree: Tree, device: torch.device) -> None:
        self._agent = SharedAgent.load(tree, getattr(self, "_agent", None))

    @abstractmethod
    def collect(self, buffer_index: int, restarts_left: int) -> Report: ...

    def ask_parts(self, method: str, *args: Any) -> list[Any]:
        return [getattr(part, method)(*args) for part in self._parts]


class EnvWorker(SamplingRole):
    """Steps the envs of `groups`. With a `link` the action server acts for them; without, it does itself."""

    def __init__(self, groups: Sequence[range], seed: int, link: socket.socket | None = None) -> None:
        self.groups, self._seed, self._link = groups, seed, link
        self._collector: Collector | None = None

    def __str__(self) -> str:
        spans = (f"{group[0]} to {group[-1]}" if len(group) > 1 else str(group[0]) for group in self.groups)
        return f"the worker of env{'s' if sum(map(len, self.groups)) > 1 else ''} {' and '.join(spans)}"

    def attach(self, control: Tree) -> None:
        super().attach(control)
        self._collector = Collector(pickle.loads(control.source.data), self.groups, self._seed, self._pulse)

    def probe(self) -> EnvSpec:
        assert self._collector
        return self._collector.probe()

    def start(self, buffers: list[Tree], spec: EnvSpec) -> None:
        assert self._collector
        self._buffers = buffers
        self._actions = (
            ServerLink(self._link, self._pulse)
            if self._link
            else Chooser(self.groups, self._seed, self._pulse)
        )
        self._parts = [self._collector] if self._link else [self._collector, self._actions]
        self._collector.start(spec)

    def collect(self, buffer_index: int, restarts_left: int) -> Report:
        assert self._collector
        buffer = self._buffers[buffer_index]
        if isinstance(self._actions, Chooser):
            self._actions.begin(buffer, self._agent, self._stop)
        return self._collector.collect(buffer, self._actions, self._stop, restarts_left)

    def close(self) -> None:
        if self._link:
            self._link.close()  # first, so that the server stops waiting for it
        if self._collector:
            self._collector.close()


class ServerWorker(SamplingRole):
    """The action server in a process of its own, where the learner does not hold it up."""

    def __init__(self, groups: Sequence[range], links: Links, seed: int, threads: int) -> None:
        self._groups, self._links, self._seed, self._threads = groups, links, seed, threads

    def __str__(self) -> str:
        return "the action server"

    def start(self, buffers: list[Tree], spec: EnvSpec) -> None:
        torch.set_num_threads(self._threads)
        self._buffers = buffers
        self._server = ActionServer(self._groups, self._links, self._seed, self._threads, self._pulse)
        self._parts = [self._server.chooser]

    def load_agent(self, tree: Tree, device: torch.device) -> None:
        super().load_agent(tree, device)
        self._acting = self._agent if device.type == "cpu" else copy.deepcopy(self._agent).to(device)
        self._acting.acting = self._agent.acting

    def collect(self, buffer_index: int, restarts_left: int) -> Report:
        if self._acting is not self._agent:
            for on_device, published in zip(tensors_of(self._acting), tensors_of(self._agent), strict=True):
                on_device.data.copy_(published)
        return self._server.serve(self._buffers[buffer_index], self._acting, self._stop)

    def close(self) -> None:
        for link in {link for group in self._links for link in group}:
            link.close()


def serve(connection: Connection, role: Role, index: int, start_method: str) -> None:
    """Answer requests until the main process closes its end."""
    torch.set_num_threads(1)
    # An env's own processes start as they would in the main process, and not as this worker did.
    multiprocessing.set_start_method(start_method, force=True)
    role.index = index
    with suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            try:
                method, args = pickle.loads(request)
                reply = cloudpickle.dumps(getattr(role, method)(*args))
            except PeerLost:
                continue  # no answer, so that the error that the user sees is the peer's own
            except Exception as error:
                reply = cloudpickle.dumps(Failure.of(error))
            connection.send_bytes(reply)
    role.close()
