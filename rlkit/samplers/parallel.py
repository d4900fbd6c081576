"""What the samplers with workers share: dealing out columns, starting workers, publishing weights."""

import itertools
import socket
from typing import Any, Unpack

from rlkit import checks
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.buffers import seal
from rlkit.samplers.action_server import Links
from rlkit.samplers.base import Sampler, SamplerOptions
from rlkit.samplers.pool import WorkerPool
from rlkit.samplers.shared_agent import SharedAgent
from rlkit.samplers.worker import EnvWorker, Role
from rlkit.system.resources import usable_cores


class ParallelSampler(Sampler):
    """`workers` defaults to the usable cores less those that the mode keeps, and is at most `n_envs`."""

    workers: int
    _kept_cores = 0

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = 8,
        horizon: int = 128,
        *,
        workers: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> None:
        self._cores = usable_cores()
        wanted = (
            max(1, self._cores - self._kept_cores) if workers is None else checks.count("workers", workers)
        )
        self.workers = min(wanted, checks.count("n_envs", n_envs))
        self._pool: WorkerPool | None = None
        self._shared_agent: SharedAgent | None = None
        self._sockets: list[socket.socket] = []
        super().__init__(env, n_envs, horizon, **options)

    def _self_acting_workers(self, seed: int) -> list[Role]:
        return [EnvWorker([columns], seed) for columns in column_runs(self.n_envs, self.workers)]

    def _served_workers(self, seed: int) -> tuple[list[Role], list[range], Links]:
        """Workers for an action server; the server's groups; and for each group its ends of the links.

        A group is adjacent columns, so that it is one slice for the server. Each worker has half of its
        envs in either group, so that it always has some to step.
        """
        shares = [len(run) for run in column_runs(self.n_envs, self.workers)]
        odd_ones = itertools.cycle((1, 0))
        firsts = [share // 2 + (next(odd_ones) if share % 2 else 0) for share in shares]
        runs = _runs(firsts + [share - first for share, first in zip(shares, firsts, strict=True)])
        workers: list[Role] = []
        links: list[dict[socket.socket, range]] = [{}, {}]
        groups = _runs([sum(firsts), self.n_envs - sum(firsts)])
        for halves in zip(runs[: self.workers], runs[self.workers :], strict=True):
            ours, theirs = socket.socketpair()
            self._sockets += ours, theirs
            workers.append(EnvWorker([columns for columns in halves if columns], seed, theirs))
            for group, group_links, columns in zip(groups, links, halves, strict=True):
                if columns:
                    group_links[ours] = range(columns.start - group.start, columns.stop - group.start)
        return workers, [columns for columns in groups if columns], [group for group in links if group]

    def _launch(self, roles: list[Role], keep: Links | None = None) -> WorkerPool:
        """Start the roles, env workers first. Only the sockets in `keep` stay open in this process."""
        pool = self._pool = WorkerPool(self._making, roles, self.timeout)
        for link in set(self._sockets).difference(*keep or ()):
            link.close()
        self._allocate(pool.call("probe", to=range(self.workers))[0], shared=True)
        pool.call("start", self._buffers, self.spec)
        seal(self._buffers[0])
        return pool

    def _publish(self, agent: Agent, to: range) -> None:
        """Only while those workers wait, which is why none ever reads weights that are half written."""
        assert self._pool
        if self._shared_agent is None or not self._shared_agent.fits(agent):
            self._shared_agent = SharedAgent(agent)
            self._pool.call("load_agent", self._shared_agent.tree, agent.device, to=to, may_import=True)
            seal(self._shared_agent.tree)
        self._shared_agent.publish()

    def _ask_parts(self, method: str, *args: Any) -> list[Any]:
        assert self._pool
        return [answer for answers in self._pool.call("ask_parts", method, *args) for answer in answers]

    def _shut_down(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
        if self._pool:
            self._pool.close()
        self._pool = self._shared_agent = None


def column_runs(n_envs: int, workers: int) -> list[range]:
    """Adjacent columns for each worker, as evenly as they go."""
    return _runs([len(range(worker, n_envs, workers)) for worker in range(workers)])


def _runs(sizes: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
