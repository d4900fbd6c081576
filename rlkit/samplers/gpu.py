"""Sampling with workers that only step envs, and batched inference in this process."""

import time
from contextlib import suppress
from typing import Any

from rlkit.adapters.pulse import Pulse
from rlkit.agents import Agent
from rlkit.buffers import Batch
from rlkit.samplers.action_server import ActionServer, PeerLost
from rlkit.samplers.chooser import Stop
from rlkit.samplers.collector import Report
from rlkit.samplers.parallel import ParallelSampler


class GpuSampler(ParallelSampler):
    """The action server runs on the agent's device, which may as well be the CPU.

    `workers` defaults to the usable cores less one, the server's. See `Sampler` for the other arguments.
    """

    mode = "gpu"
    _kept_cores = 1

    def _start(self, seed: int) -> None:
        workers, groups, links = self._served_workers(seed)
        pool = self._launch(workers, keep=links)
        threads = max(1, self._cores - self.workers)
        self._server = ActionServer(groups, links, seed, threads, Pulse(), pool.poll)

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        assert self._pool
        started, served = time.perf_counter(), Report()
        self._pool.send("collect", 0, self._restarts_left, stop=stop)
        with suppress(PeerLost):  # the wait below says what became of it
            served = self._server.serve(self._buffers[0], agent, stop)
        reports = self._pool.wait()
        return self._batch(
            0, [*reports, served], waiting=time.perf_counter() - started - served.inference_seconds
        )

    def _ask_parts(self, method: str, *args: Any) -> list[Any]:
        return [*super()._ask_parts(method, *args), getattr(self._server.chooser, method)(*args)]
