"""Sampling in worker processes that each choose their own envs' actions."""

import time

from rlkit.agents import Agent
from rlkit.buffers import Batch
from rlkit.samplers.chooser import Stop
from rlkit.samplers.parallel import ParallelSampler


class CpuSampler(ParallelSampler):
    """Workers write straight into a shared buffer, and hear from this process once a batch.

    `workers` defaults to the cores that this process may use. See `Sampler` for the other arguments.
    """

    mode = "cpu"

    def _start(self, seed: int) -> None:
        self._launch(self._self_acting_workers(seed))

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        assert self._pool
        self._publish(agent, to=range(self.workers))
        started = time.perf_counter()
        reports = self._pool.call("collect", 0, self._restarts_left, stop=stop)
        return self._batch(0, reports, waiting=time.perf_counter() - started)
