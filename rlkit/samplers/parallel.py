"""The samplers with workers. They differ in who chooses the actions, and in where the workers run."""

import copy
import itertools
import pickle
import socket
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlkit import distributed
from rlkit.adapters.attributes import Request
from rlkit.adapters.game_group import NewOpponents
from rlkit.adapters.heartbeat import Heartbeat, Stop
from rlkit.agents import Agent
from rlkit.buffers import Batch, Tree, leaves
from rlkit.samplers.action_server import ActionServer, Links
from rlkit.samplers.base import Sampler
from rlkit.samplers.collector import Report
from rlkit.samplers.host_buffers import batch_in
from rlkit.samplers.workers import AgentCopy, EnvWorker, ServerWorker
from rlkit.system.resources import usable_cores
from rlkit.workers.pickling import pickled
from rlkit.workers.process_transport import ProcessTransport
from rlkit.workers.ray_start import cluster_address
from rlkit.workers.ray_transport import RayTransport
from rlkit.workers.supervisor import Supervisor, Transport
from rlkit.workers.worker import Failure, PeerLost, Worker


class ParallelSampler(Sampler):
    """Each worker fills some columns of the buffer. A subclass's `_start` makes them and calls `_launch`."""

    _supervisor: Supervisor | None = None
    _agent_copy: AgentCopy | None = None
    _sockets: tuple[socket.socket, ...] = ()
    _learner_cores: int | None = None
    _stop: Stop | None = None

    def _choose_workers(self, default: int) -> int:
        workers = min(self.settings.workers or max(1, default), self.n_envs)
        self.settings = replace(self.settings, workers=workers)
        return workers

    def _launch(
        self,
        workers: list[Worker],
        acting: range,
        transport: Transport | None = None,
        own_links: Links = (),
    ) -> Supervisor:
        """Env workers come first. Those in `acting` get the agent, and `own_links` stay open here."""
        timeout = self.settings.timeout
        transport = transport or ProcessTransport(len(workers), timeout)
        supervisor = self._supervisor = Supervisor(transport, workers, self._making, timeout)
        for link in set(self._sockets).difference(*own_links):
            link.close()
        self._acting, self._filling, self._is_under_way = acting, 0, False
        self._finished: tuple[list[Report], float] | None = None
        """The outcome of the batch under way, if something else has had to wait for it."""
        self._allocate(supervisor.set_up("probe", to=range(self.workers or 0))[0], transport.shares_memory)
        if transport.shares_memory:
            supervisor.set_up("use_buffers", *self._buffers)
        else:
            supervisor.set_up("allocate_buffer", self._step_example, self.n_rows)
        supervisor.set_up("start", self.spec)
        return supervisor

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        """A sampler that runs ahead starts the next batch before it hands this one over."""
        lag = int(self._is_under_way)
        if not self._is_under_way:
            self._start_batch(agent, stop)
        finished, self._finished, self._stop = self._finished, None, stop
        filled, (reports, waiting) = self._filling, finished or self._finish_batch(agent, stop)
        self._filling, self._is_under_way = (filled + 1) % len(self._buffers), False
        if self._runs_ahead and not (stop and stop()):
            self._start_batch(agent, stop)
        batch = self._batch(self._buffers[filled], reports, waiting)
        return replace(batch, lag=lag, free_cores=self._learner_cores)

    def _batch(self, buffer: Tree, reports: list[Report], waiting: float) -> Batch:
        return batch_in(buffer, reports, waiting)

    def _start_batch(self, agent: Agent, stop: Stop | None) -> None:
        """The workers are idle here, which is why none ever reads weights that are half written."""
        assert self._supervisor
        weights = self._publish(agent) if self._acting else None
        self._supervisor.send("collect", self._filling, self._restarts_left, weights, stop=stop)
        self._is_under_way = True

    def _finish_batch(self, agent: Agent, stop: Stop | None) -> tuple[list[Report], float]:
        """The workers' reports, and the seconds that this process waited for them."""
        assert self._supervisor
        started = time.perf_counter()
        return self._supervisor.wait(stop), time.perf_counter() - started

    def _publish(self, agent: Agent) -> object:
        """Gives the weights to send with the request, or None where the workers see them already."""
        assert self._supervisor
        transport = self._supervisor.transport
        if self._agent_copy is None or not self._agent_copy.fits(agent):
            self._agent_copy = AgentCopy(agent, transport.shares_memory)
            tree = (
                self._agent_copy.tree if transport.shares_memory else transport.share(self._agent_copy.tree)
            )
            self._supervisor.set_up("load_agent", tree, agent.device, to=self._acting, may_import=True)
        self._agent_copy.update_weights()
        return None

    def _call_components(self, method: str, *args: object) -> list[Any]:
        assert self._supervisor
        if self._is_under_way and not self._finished:
            self._supervisor.wait(stop=lambda: True)
        self._is_under_way, self._finished = False, None
        request = pickled("The sampler's state", (method, args))
        return list(itertools.chain(*self._supervisor.call("call_components", request)))

    def _access(self, request: Request | NewOpponents) -> dict[int, list[object]]:
        payload, results = pickled(f"The value for {request.name}", request), dict[int, list[object]]()
        for worker, (answer,) in enumerate(self._ask_env_workers("access", payload)):
            if isinstance(answer, Failure):
                answer.raise_from(f"worker {worker}")
            results |= pickle.loads(answer)
        return results

    def _env_states(self) -> dict[str, object]:
        return {key: state for part in self._ask_env_workers("env_states") for key, state in part.items()}

    def _ask_env_workers(self, method: str, *args: object) -> list[Any]:
        """Waits for any batch under way, which is kept for the next `collect`."""

        def ask() -> list[Any]:
            assert self._supervisor
            if self._is_under_way and not self._finished:
                started = time.perf_counter()
                self._finished = self._supervisor.wait(self._stop), time.perf_counter() - started
            self._supervisor.send(method, *args, to=range(self.workers or 0))
            return self._supervisor.wait()

        with self._closing_on_error():
            return self._with_restarts(ask)

    def _shut_down(self) -> None:
        for link in self._sockets:
            link.close()
        if self._supervisor:
            self._supervisor.close()
        self._supervisor, self._agent_copy, self._sockets = None, None, ()

    def _acting_workers(self, count: int, seed: int) -> list[Worker]:
        return [EnvWorker([columns], seed) for columns in _split_evenly(self.n_envs, count)]

    def _served_workers(self, count: int, seed: int) -> tuple[list[Worker], list[range], Links]:
        """Workers for an action server, the server's two groups of columns, and its links for each group.

        A group's columns are adjacent, so that it is one slice for the server. Each worker has half of its
        envs in either group, so that it always has some to step.
        """
        shares = [len(columns) for columns in _split_evenly(self.n_envs, count)]
        odd_ones = itertools.cycle((1, 0))
        firsts = [share // 2 + (next(odd_ones) if share % 2 else 0) for share in shares]
        spans = _adjacent(firsts + [share - first for share, first in zip(shares, firsts, strict=True)])
        workers: list[Worker] = []
        links: list[dict[socket.socket, range]] = [{}, {}]
        groups = _adjacent([sum(firsts), self.n_envs - sum(firsts)])
        for halves in zip(spans[:count], spans[count:], strict=True):
            ours, theirs = socket.socketpair()
            self._sockets += ours, theirs
            workers.append(EnvWorker([columns for columns in halves if columns], seed, theirs))
            for group, group_links, columns in zip(groups, links, halves, strict=True):
                if columns:
                    group_links[ours] = range(columns.start - group.start, columns.stop - group.start)
        return workers, [columns for columns in groups if columns], [group for group in links if group]


class CpuSampler(ParallelSampler):
    """Workers act for their own envs, and write into a shared buffer. See `Sampler` for the arguments."""

    mode = "cpu"

    def _start(self, seed: int) -> None:
        count = self._choose_workers(default=usable_cores())
        self._launch(self._acting_workers(count, seed), acting=range(count))


class GpuSampler(ParallelSampler):
    """Workers only step envs. An action server in this process acts for all of them on the agent's device,
    which may also be the CPU. See `Sampler` for the arguments."""

    mode = "gpu"

    def _start(self, seed: int) -> None:
        count = self._choose_workers(default=usable_cores() - 1)
        workers, groups, links = self._served_workers(count, seed)
        supervisor = self._launch(workers, acting=range(0), own_links=links)
        threads = max(1, usable_cores() - count)
        self._server = ActionServer(groups, links, seed, threads, Heartbeat(), supervisor.poll)

    def _finish_batch(self, agent: Agent, stop: Stop | None) -> tuple[list[Report], float]:
        assert self._supervisor
        started, served = time.perf_counter(), Report()
        with suppress(PeerLost):  # the wait below says what became of it
            served = self._server.serve(self._buffers[0], agent, stop)
        return [*self._supervisor.wait(), served], time.perf_counter() - started - served.inference_seconds

    def _call_components(self, method: str, *args: object) -> list[Any]:
        return [*super()._call_components(method, *args), getattr(self._server.actor, method)(*args)]


class AsyncSampler(ParallelSampler):
    """`collect` hands over the batch that was gathered meanwhile, and starts the next in a second buffer.

    A whole batch is gathered with the weights of the `collect` before. So `batch.lag` is at most 1, and a
    seed gives the same run however fast either side is. See `Sampler` for the arguments.
    """

    mode = "async"
    _n_buffers = 2

    def _start(self, seed: int) -> None:
        inference = self.settings.inference or ("server" if torch.cuda.is_available() else "workers")
        self.settings = replace(self.settings, inference=inference)
        count = self._choose_workers(default=usable_cores() - (2 if inference == "server" else 1))
        spare = usable_cores() - count
        server_threads = max(1, spare // 2) if inference == "server" else 0
        self._learner_cores = max(1, spare - server_threads)
        if server_threads:
            workers, groups, links = self._served_workers(count, seed)
            self._launch(
                [*workers, ServerWorker(groups, links, seed, server_threads)], range(count, count + 1)
            )
        else:
            self._launch(self._acting_workers(count, seed), acting=range(count))


class RaySampler(ParallelSampler):
    """Each Ray actor steps some envs and acts for them on its CPU. One that is lost is replaced.

    By default there is an actor for each of the cluster's CPUs. See `Sampler` for the arguments.
    """

    mode = "ray"

    def _start(self, seed: int) -> None:
        transport = RayTransport(self.settings.address, self.settings.timeout)
        # Without a cluster, each rank has a Ray of its own, with its share of the cores.
        sharing = distributed.world_size() if cluster_address(self.settings.address) else 1
        count = self._choose_workers(default=transport.n_cpus // sharing)
        self._stored_weights: tuple[Tree, object] | None = None
        self._launch(self._acting_workers(count, seed), range(count), transport)

    def _publish(self, agent: Agent) -> object:
        """Each version of the weights goes into Ray's store once, from where each node fetches it once."""
        super()._publish(agent)
        assert self._supervisor
        assert self._agent_copy
        weights = self._agent_copy.tree.weights
        if not (self._stored_weights and _are_equal(weights, self._stored_weights[0])):
            self._stored_weights = copy.deepcopy(weights), self._supervisor.transport.share(weights)
        return self._stored_weights[1]

    def _batch(self, buffer: Tree, reports: list[Report], waiting: float) -> Batch:
        for columns, report in zip(_split_evenly(self.n_envs, len(reports)), reports, strict=True):
            buffer[:, columns.start : columns.stop] = report.buffer
        return super()._batch(buffer, reports, waiting)

    def _collect_with_restarts(self, agent: Agent, stop: Stop | None) -> Batch:
        batch = super()._collect_with_restarts(agent, stop)
        assert self._supervisor
        batch.failures.extend(self._supervisor.losses)  # only now, because these use up none of the restarts
        self._supervisor.losses.clear()
        return batch


def _are_equal(first: Tree, second: Tree) -> bool:
    return first.keys() == second.keys() and all(map(np.array_equal, leaves(first), leaves(second)))


def _split_evenly(n_envs: int, workers: int) -> list[range]:
    """Adjacent columns for each worker."""
    return _adjacent([len(range(worker, n_envs, workers)) for worker in range(workers)])


def _adjacent(sizes: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
