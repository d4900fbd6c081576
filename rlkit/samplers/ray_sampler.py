"""Sampling in Ray actors, on this machine or on a cluster."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from rlkit import checks
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.agents.structure import structure_of
from rlkit.buffers import Array, Batch
from rlkit.samplers.base import Sampler, SamplerOptions
from rlkit.samplers.chooser import Stop
from rlkit.samplers.parallel import column_runs
from rlkit.samplers.pickling import pickled, pickled_source
from rlkit.samplers.ray_pool import Actor, Job, RayPool
from rlkit.samplers.shared_agent import on_cpu, tensors_of
from rlkit.system import ranks
from rlkit.system.ray_start import cluster_address, start_ray


class RaySampler(Sampler):
    """Each actor steps some envs and acts for them on its CPU. One that is lost is replaced.

    Args:
        address: of a cluster to join. Default: a Ray that is running in this program, or else a local one.
        workers: actors. Default: one for each of the cluster's CPUs.
        overlap: gather the next batch while the algo learns, with a lag of 1.

    See `Sampler` for the other arguments.
    """

    mode = "ray"
    workers: int

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = 8,
        horizon: int = 128,
        *,
        workers: int | None = None,
        address: str | None = None,
        overlap: bool = False,
        **options: Unpack[SamplerOptions],
    ) -> None:
        self._wanted = None if workers is None else checks.count("workers", workers)
        self.address, self.overlap = address, checks.flag("overlap", overlap)
        self._pool: RayPool | None = None
        self._agent: tuple[list[Any], Any] | None = None
        self._weights: tuple[Array, Any] | None = None
        super().__init__(env, n_envs, horizon, **options)

    def _start(self, seed: int) -> None:
        self._pickled_source, self._ray = pickled_source(self._making), start_ray(self.address)
        cpus = int(self._ray.cluster_resources().get("CPU", 1))
        # Without a cluster, each rank has a Ray of its own, with its share of the cores.
        sharing = ranks.count() if cluster_address(self.address) else 1
        self.workers = min(self.n_envs, self._wanted or max(1, cpus // sharing))
        self._runs, self._is_under_way = column_runs(self.n_envs, self.workers), False
        pool = self._pool = RayPool(self._ray, self._runs, seed, self._making.name, self.timeout)
        self._allocate(pool.run(self._probing)[0], shared=False)
        pool.run(self._starting)

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        assert self._pool
        lag, started = int(self._is_under_way), time.perf_counter()
        if not self._is_under_way:
            self._pool.send(self._collecting(agent, stop))
        results, waiting = self._pool.wait(stop), time.perf_counter() - started
        self._is_under_way = bool(self.overlap and not (stop and stop()))
        if self._is_under_way:
            self._pool.send(self._collecting(agent, stop))
        for columns, (rows, _) in zip(self._runs, results, strict=True):
            self._buffers[0][:, columns.start : columns.stop] = rows
        return replace(self._batch(0, [report for _, report in results], waiting), lag=lag)

    def _collect_with_restarts(self, agent: Agent, stop: Stop | None) -> Batch:
        batch = super()._collect_with_restarts(agent, stop)
        assert self._pool
        batch.failures.extend(self._pool.losses)  # only now, since these use up none of the restarts
        self._pool.losses.clear()
        return batch

    def _ask_parts(self, method: str, *args: Any) -> list[Any]:
        assert self._pool
        if self._is_under_way:
            self._pool.wait(stop=lambda: True)
            self._is_under_way = False

        def asking(actor: Actor) -> Job:
            yield from self._starting(actor)
            return (yield "ask_parts", method, *args)

        return [answer for answers in self._pool.run(asking) for answer in answers]

    def _shut_down(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    def _probing(self, actor: Actor) -> Job:
        if "spec" not in actor.holds:
            actor.holds["spec"] = yield "probe", self._pickled_source, actor.columns, actor.seed
        return actor.holds["spec"]

    def _starting(self, actor: Actor) -> Job:
        """Every job begins with this, since its actor may be a replacement."""
        yield from self._probing(actor)
        if "envs" not in actor.holds:
            actor.holds["envs"] = yield "start", self.spec, self._row_example, self.horizon

    def _collecting(self, agent: Agent, stop: Stop | None) -> Callable[[Actor], Job]:
        """Each version of the weights goes into Ray's store once, from where each node fetches it once."""
        raw = [tensor.detach().cpu().flatten().view(torch.uint8).numpy() for tensor in tensors_of(agent)]
        packed = np.concatenate(raw)
        structure = structure_of(agent)
        if self._agent is None or self._agent[0] != structure:
            self._agent, self._weights = (structure, self._ray.put(pickled("The agent", on_cpu(agent)))), None
        if self._weights is None or not np.array_equal(packed, self._weights[0]):
            self._weights = packed, self._ray.put(packed)
        assert self._agent
        copy, weights = self._agent[1], self._weights[1]

        def collecting(actor: Actor) -> Job:
            yield from self._starting(actor)
            if actor.holds.get("agent") is not copy:
                yield "load_agent", copy
            new = None if actor.holds.get("weights") is weights else weights
            actor.holds |= {"agent": copy, "weights": weights}
            return (yield "collect", new, self._restarts_left, bool(stop and stop()))

        return collecting
