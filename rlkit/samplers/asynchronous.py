"""Sampling that goes on while the algo learns."""

import time
from dataclasses import replace
from typing import Any, Literal, Unpack

import torch

from rlkit import checks
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.buffers import Batch
from rlkit.samplers.base import SamplerOptions
from rlkit.samplers.chooser import Stop
from rlkit.samplers.parallel import ParallelSampler
from rlkit.samplers.worker import ServerWorker


class AsyncSampler(ParallelSampler):
    """`collect` hands over the batch that was gathered meanwhile, and starts the next in a second buffer.

    One version of the weights gathers a whole batch, and it is the one from the `collect` before. So
    `batch.lag` is at most 1, and a seed gives the same run however fast either side is.

    Args:
        inference: "workers" act for their own envs on the CPU; a "server" acts for all on the agent's
            device. Default: the server if there is a CUDA device.
        workers: default: the usable cores, less one for the learner and one for the server.

    See `Sampler` for the other arguments.
    """

    mode = "async"
    inference: str
    _n_buffers = 2

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = 8,
        horizon: int = 128,
        *,
        workers: int | None = None,
        inference: Literal["server", "workers"] | None = None,
        **options: Unpack[SamplerOptions],
    ) -> None:
        default = "server" if torch.cuda.is_available() else "workers"
        self.inference = checks.choice("inference", inference or default, ("server", "workers"))
        self._kept_cores = 2 if self.inference == "server" else 1
        self._version = 0
        self._filling = 0
        super().__init__(env, n_envs, horizon, workers=workers, **options)

    def _start(self, seed: int) -> None:
        self._filling_version: int | None = None
        spare = self._cores - self.workers
        server_threads = max(1, spare // 2) if self.inference == "server" else 0
        if server_threads:
            roles, groups, links = self._served_workers(seed)
            self._actors = range(self.workers, self.workers + 1)
            roles.append(ServerWorker(groups, links, seed, server_threads))
        else:
            roles, self._actors = self._self_acting_workers(seed), range(self.workers)
        self._learner_cores = max(1, spare - server_threads)
        self._launch(roles)

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        assert self._pool
        self._version += 1
        if self._filling_version is None:
            self._start_batch(agent, stop)
        started = time.perf_counter()
        reports = self._pool.wait(stop)
        waiting = time.perf_counter() - started
        filled, lag = self._filling, self._version - (self._filling_version or 0)
        self._filling, self._filling_version = 1 - filled, None
        if not (stop and stop()):
            self._start_batch(agent, stop)
        return replace(self._batch(filled, reports, waiting), lag=lag, free_cores=self._learner_cores)

    def _ask_parts(self, method: str, *args: Any) -> list[Any]:
        assert self._pool
        if self._filling_version is not None:
            self._pool.wait(stop=lambda: True)
            self._filling_version = None
        return super()._ask_parts(method, *args)

    def _start_batch(self, agent: Agent, stop: Stop | None) -> None:
        assert self._pool
        self._publish(agent, to=self._actors)
        self._filling_version = self._version
        self._pool.send("collect", self._filling, self._restarts_left, stop=stop)
