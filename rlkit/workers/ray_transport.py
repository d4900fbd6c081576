"""Workers in Ray actors, on this machine or on a cluster. Data travels through Ray's object store."""

import time
import traceback
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rlkit.adapters.heartbeat import Heartbeat, close_seconds
from rlkit.buffers import Tree
from rlkit.errors import UsageError
from rlkit.workers.ray_start import start_ray
from rlkit.workers.supervisor import Lost, Transport
from rlkit.workers.worker import Failure, Worker

_LOSSES = "RayActorError", "ActorUnschedulableError", "ObjectLostError", "NodeDiedError", "OutOfMemoryError"
_HEARTBEAT_SECONDS = 0.5


class _Host:
    """The Ray actor. `call` runs on one of its two threads, and `poll` answers on the other meanwhile."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._number, self._stopped_up_to = worker, 0, -1
        worker.attach(Heartbeat(), lambda: self._number <= self._stopped_up_to)
        # Ray hands a call to either thread, but a renderer or a database may belong to the one that made it.
        self._env_thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))

    def call(self, number: int, stopped_up_to: int, method: str, *args: object) -> object:
        def run() -> object:
            self._number = number
            return getattr(self._worker, method)(*args)

        self.poll(stopped_up_to)
        try:
            return self._env_thread.submit(run).result()
        except Exception as error:
            return Failure.of(error)

    def poll(self, stopped_up_to: int) -> list[int]:
        """Gives the heartbeat. Calls are numbered, because a stop may overtake the call that it is for."""
        self._stopped_up_to = max(self._stopped_up_to, stopped_up_to)
        return self._worker.heartbeat.cells.tolist()


@dataclass
class _Actor:
    handle: Any
    node: str
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    """A copy of the worker's, as of the last poll."""
    answer: object = None
    next_heartbeat: object = None
    """Like `answer`, a reference to what is on its way."""


class RayTransport(Transport):
    shares_memory = False
    max_replacements = 3  # an actor that is lost more often is being killed by its own envs

    def __init__(self, address: str | None, timeout: float) -> None:
        self._ray, self._timeout = start_ray(address), timeout
        self._actors: dict[int, _Actor] = {}
        self._n_calls, self._stopped_up_to, self._is_stopped = 0, -1, False
        self._polled_at = time.monotonic()

    @property
    def n_cpus(self) -> int:
        return int(self._ray.cluster_resources().get("CPU", 1))

    def start(self, index: int, worker: Worker) -> Heartbeat:
        if lost := self._actors.get(index):
            self.kill(index)
        # Ray may not know yet that the lost actor's node is dead.
        node = self._emptiest_node(avoiding=lost.node if lost else None)
        place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        # It reserves no CPU, or it could wait for ever: in a Tune trial, or when a node has been lost.
        remote = self._ray.remote(num_cpus=0, max_concurrency=2, scheduling_strategy=place)
        self._actors[index] = _Actor(remote(_Host).remote(worker), node)
        return self._actors[index].heartbeat

    def share(self, tree: Tree) -> object:
        self._require_ray()
        return self._ray.put(tree)

    def send(self, index: int, method: str, args: Sequence[object]) -> None:
        self._require_ray()
        self._n_calls += 1
        if self._is_stopped:
            self._stopped_up_to = self._n_calls
        actor = self._actors[index]
        actor.answer = actor.handle.call.remote(self._n_calls, self._stopped_up_to, method, *args)

    def receive(self, indices: Sequence[int], seconds: float) -> dict[int, object]:
        if time.monotonic() - self._polled_at > _HEARTBEAT_SECONDS:
            self._polled_at = time.monotonic()
            for index in indices:
                self._poll(self._actors[index])
        awaited = {self._actors[index].answer: index for index in indices}
        ready, _ = self._ray.wait(list(awaited), timeout=seconds)
        return {awaited[answer]: self._fetch(answer) for answer in ready}

    def set_stop(self, is_stopped: bool) -> None:
        self._is_stopped = is_stopped
        if is_stopped and self._stopped_up_to < self._n_calls and self._ray.is_initialized():
            self._stopped_up_to = self._n_calls
            for actor in self._actors.values():
                actor.handle.poll.remote(self._stopped_up_to)

    def kill(self, index: int) -> None:
        self._ray.kill(self._actors[index].handle)

    def close(self) -> None:
        if self._ray.is_initialized() and self._actors:
            self.set_stop(True)
            for index in self._actors:
                self.send(index, "close", ())
            closing = [actor.answer for actor in self._actors.values()]
            self._ray.wait(closing, num_returns=len(closing), timeout=min(close_seconds(self._timeout), 1e6))
            for index in self._actors:
                self.kill(index)
        self._actors = {}

    def _require_ray(self) -> None:
        if not self._ray.is_initialized():  # or the next call would start another, with Ray's defaults
            raise UsageError("Ray has been shut down under this sampler. Make a new one.")

    def _fetch(self, answer: object) -> object:
        try:
            return self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            if issubclass(type(error), tuple(getattr(self._ray.exceptions, name) for name in _LOSSES)):
                return Lost(type(error).__name__, error)
            return Failure(None, f"Ray failed: {error}", traceback.format_exc())

    def _poll(self, actor: _Actor) -> None:
        if actor.next_heartbeat and self._ray.wait([actor.next_heartbeat], timeout=0)[0]:
            with suppress(self._ray.exceptions.RayError):  # its call will fail too
                actor.heartbeat.cells[:] = np.array(self._ray.get(actor.next_heartbeat), np.int64).data
            actor.next_heartbeat = None
        actor.next_heartbeat = actor.next_heartbeat or actor.handle.poll.remote(self._stopped_up_to)

    def _emptiest_node(self, avoiding: str | None) -> str:
        """By actors per CPU. Ray itself would put an actor that reserves no CPU anywhere."""
        alive = (node for node in self._ray.nodes() if node["Alive"])
        cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in alive}
        taken = Counter(actor.node for actor in self._actors.values())
        nodes = [node for node in cpus if cpus[node]] or list(cpus)  # a head often offers no CPU
        return str(min(nodes, key=lambda node: (node == avoiding, (taken[node] + 1) / (cpus[node] or 1))))
