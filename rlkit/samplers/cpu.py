"""Sampling in worker processes that each choose their own envs' actions."""

from typing import Unpack

from rlkit import checks
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.buffers import Episode, seal
from rlkit.samplers.base import Sampler, SamplerOptions
from rlkit.samplers.collector import Stop
from rlkit.samplers.pool import WorkerPool
from rlkit.samplers.shared_agent import SharedAgent
from rlkit.system.resources import usable_cores


class CpuSampler(Sampler):
    """Workers write straight into a shared buffer, and hear from this process once a batch.

    `workers` defaults to the cores that this process may use, and is at most `n_envs`.
    See `Sampler` for the other arguments.
    """

    mode = "cpu"
    workers: int

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = 8,
        horizon: int = 128,
        *,
        workers: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> None:
        self.workers = usable_cores() if workers is None else checks.count("workers", workers)
        self._pool: WorkerPool | None = None
        self._shared_agent: SharedAgent | None = None
        super().__init__(env, n_envs, horizon, **options)

    def _start(self) -> None:
        self.workers = min(self.workers, self.n_envs)
        self._pool = WorkerPool(self.source, self.n_envs, self.workers, self.seed, self.timeout)
        spec = self._pool.call("probe")[0]
        self._allocate(spec, shared=True)
        self._pool.call("start", self._buffer, spec)
        seal(self._buffer)

    def _fill(self, agent: Agent, stop: Stop | None) -> list[Episode]:
        assert self._pool
        if self._shared_agent is None or not self._shared_agent.fits(agent):
            self._shared_agent = SharedAgent(agent)
            self._pool.call("load_agent", self._shared_agent.tree, may_import=True)
            seal(self._shared_agent.tree)
        self._shared_agent.publish()
        return [episode for episodes in self._pool.call("collect", stop=stop) for episode in episodes]

    def _shut_down(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = self._shared_agent = None
