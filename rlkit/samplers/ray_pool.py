"""The driver's hold on its Ray actors. Every wait notices one that is lost or stuck."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse, close_seconds, stuck_for
from rlkit.errors import EnvError, UsageError, WorkerError
from rlkit.samplers.chooser import Stop
from rlkit.samplers.pool import LEAST_IMPORT_SECONDS, patience_of
from rlkit.samplers.ray_actor import RayWorker
from rlkit.samplers.worker import Failure

# An actor that is lost more often than this in one job is being killed by its own envs.
_MOST_LOSSES = 3
_LOSSES = "RayActorError", "ActorUnschedulableError", "ObjectLostError", "NodeDiedError", "OutOfMemoryError"
_PULSE_SECONDS = 0.5

Job = Generator[tuple[Any, ...], Any, Any]
"""Yields calls of one `RayWorker`, gets their answers, and returns a result."""


class Actor:
    def __init__(self, ray: Any, columns: range, seed: int, node: str) -> None:
        # It reserves no CPU, or it could wait for ever: in a Tune trial, or when a node has been lost.
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        self.handle = ray.remote(num_cpus=0, max_concurrency=2, scheduling_strategy=place)(RayWorker).remote()
        self.columns, self.seed, self.node, self.pulse = columns, seed, node, Pulse()
        self.holds: dict[str, Any] = {}
        """For jobs, to note what they have sent it."""
        self.next_pulse: Any = None

    def __str__(self) -> str:
        return f"the actor of envs {self.columns[0]} to {self.columns[-1]}"


class RayPool:
    """Runs a job on every actor. A lost actor is replaced, with a new seed, and its job begins again."""

    def __init__(self, ray: Any, runs: Sequence[range], seed: int, env_name: str, timeout: float) -> None:
        self._ray, self._env_name, self._timeout = ray, env_name, timeout
        self._actors: list[Actor] = []
        for columns in runs:
            self._actors.append(Actor(ray, columns, seed, self._emptiest_node()))
        self._number = 0
        self.losses: list[str] = []

    def run(self, job: Callable[[Actor], Job]) -> list[Any]:
        self.send(job)
        return self.wait()

    def send(self, job: Callable[[Actor], Job]) -> None:
        if not self._ray.is_initialized():  # or the next call would start another, with Ray's defaults
            raise UsageError("Ray has been shut down under this sampler. Make a new one.")
        self._job, self._number, self._lost = job, self._number + 1, [0] * len(self._actors)
        self._results: dict[int, Any] = {}
        self._calls: dict[Any, tuple[int, Job, str]] = {}
        for index, actor in enumerate(self._actors):
            self._advance(index, job(actor), None)

    def wait(self, stop: Stop | None = None) -> list[Any]:
        """The jobs' results, in order. Once `stop()` is true the actors are told."""
        polled_at, has_told = time.monotonic(), False
        while self._calls:
            is_news = bool(stop and stop()) and not has_told
            if is_news or time.monotonic() - polled_at > _PULSE_SECONDS:
                polled_at, has_told = time.monotonic(), has_told or is_news
                for index, _, method in self._calls.values():
                    self._poll(self._actors[index], method, has_told, is_news)
            for call in self._ray.wait(list(self._calls), timeout=POLL_SECONDS)[0]:
                index, job, _ = self._calls.pop(call)
                try:
                    answer = self._ray.get(call)
                except self._ray.exceptions.RayError as error:
                    if not isinstance(error, tuple(getattr(self._ray.exceptions, name) for name in _LOSSES)):
                        raise WorkerError(f"{self._actors[index]} failed in Ray: {error}") from error
                    job, answer = self._replace(index, error), None
                if isinstance(answer, Failure):
                    answer.raise_from(str(self._actors[index]))
                self._advance(index, job, answer)
        return [self._results[index] for index in range(len(self._actors))]

    def close(self) -> None:
        if self._ray.is_initialized():
            for actor in self._actors:
                actor.handle.poll.remote(self._number)
            closing = [actor.handle.call.remote(0, "close") for actor in self._actors]
            self._ray.wait(closing, num_returns=len(closing), timeout=min(close_seconds(self._timeout), 1e6))
            for actor in self._actors:
                self._ray.kill(actor.handle)

    def _emptiest_node(self, avoiding: str | None = None) -> str:
        """By actors for each CPU. Unless it is bound to a node, Ray puts such an actor anywhere."""
        cpus = {
            node["NodeID"]: node["Resources"].get("CPU", 0) for node in self._ray.nodes() if node["Alive"]
        }
        taken = Counter(actor.node for actor in self._actors)
        nodes = [node for node in cpus if cpus[node]] or list(cpus)  # a head often offers no CPU
        return str(min(nodes, key=lambda node: (node == avoiding, (taken[node] + 1) / (cpus[node] or 1))))

    def _advance(self, index: int, job: Job, answer: Any) -> None:
        try:
            method, *args = job.send(answer)
        except StopIteration as end:
            self._results[index] = end.value
            return
        self._actors[index].pulse.watch()
        self._calls[self._actors[index].handle.call.remote(self._number, method, *args)] = index, job, method

    def _poll(self, actor: Actor, method: str, stop: bool, is_news: bool) -> None:
        if actor.next_pulse and self._ray.wait([actor.next_pulse], timeout=0)[0]:
            with suppress(self._ray.exceptions.RayError):  # its call will say so too
                actor.pulse.cells[:] = np.array(self._ray.get(actor.next_pulse), np.int64).data
            actor.next_pulse = None
        if is_news or not actor.next_pulse:
            actor.next_pulse = actor.handle.poll.remote(self._number * stop)
        env, phase = actor.pulse.place
        may_import = phase is Phase.IDLE and method in ("probe", "load_agent")
        patience = max(self._timeout, LEAST_IMPORT_SECONDS) if may_import else self._timeout
        if actor.pulse.still_for() > patience_of(actor.pulse, patience):
            self._ray.kill(actor.handle)
            if phase is Phase.IDLE:
                raise WorkerError(f"{actor} failed outside any env: {stuck_for(patience)}")
            raise EnvError(
                f"env {env} ({self._env_name}) failed in {phase!s}, in {actor}: {stuck_for(patience)}"
            )

    def _replace(self, index: int, error: Any) -> Job:
        old = self._actors[index]
        self._lost[index] += 1
        if self._lost[index] > _MOST_LOSSES:
            raise WorkerError(f"{old} ({self._env_name}) died {self._lost[index]} times in a row") from error
        self._ray.kill(old.handle)
        self.losses.append(f"{old} was lost ({type(error).__name__})")
        # Ray may not know yet that the old node is dead.
        seed, node = seeding.next_seed(old.seed, self._number), self._emptiest_node(avoiding=old.node)
        self._actors[index] = Actor(self._ray, old.columns, seed, node)
        return self._job(self._actors[index])
