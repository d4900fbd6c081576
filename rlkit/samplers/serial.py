"""Sampling in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.adapters.attributes import Request
from rlkit.adapters.game_group import NewOpponents
from rlkit.adapters.heartbeat import Stop, WatchedHeartbeat, close_seconds
from rlkit.agents import Agent
from rlkit.buffers import Batch
from rlkit.samplers.actor import Actor
from rlkit.samplers.base import Sampler
from rlkit.samplers.collector import Collector
from rlkit.samplers.host_buffers import batch_in
from rlkit.system.resources import torch_threads
from rlkit.system.working_folder import WorkingFolder


class SerialSampler(Sampler):
    """Steps every env in this process, where a debugger can reach it. See `Sampler` for the arguments."""

    mode = "serial"

    def _start(self, seed: int) -> None:
        self._heartbeat, self._folder = WatchedHeartbeat(), WorkingFolder()
        self._collector = Collector(self._making, [range(self.n_envs)], seed, self._heartbeat)
        with self._calling_envs(self.settings.timeout):
            spec = self._collector.probe()
            self._allocate(spec, shared=False)
            self._collector.start(spec)
        self._actor = Actor([range(self.n_envs)], seed)

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        with self._calling_envs(self.settings.timeout), torch_threads(agent.useful_threads):
            stop = self._folder.outside(stop) if stop and self._folder.has_moved() else stop
            self._actor.begin(self._buffers[0], agent, stop)
            report = self._collector.collect(self._buffers[0], self._actor, stop, self._restarts_left)
        return batch_in(self._buffers[0], [report], waiting=0.0)

    def _call_components(self, method: str, *args: object) -> list[Any]:
        with self._calling_envs(self.settings.timeout):
            return [getattr(part, method)(*args) for part in (self._collector, self._actor)]

    def _access(self, request: Request | NewOpponents) -> dict[int, list[object]]:
        with self._calling_envs(self.settings.timeout):
            return self._collector.access(request)

    def _shut_down(self) -> None:
        with self._calling_envs(close_seconds(self.settings.timeout)):
            self._collector.close()

    @contextmanager
    def _calling_envs(self, timeout: float) -> Iterator[None]:
        with self._folder.active(), self._heartbeat.timed(timeout):
            yield
