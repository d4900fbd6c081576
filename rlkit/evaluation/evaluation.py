"""Measuring a policy over whole episodes."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSource
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.buffers import seal
from rlkit.errors import UsageError
from rlkit.evaluation import metrics
from rlkit.evaluation.episodes import Case, EvaluationWorker, Match, OnStep, Outcome
from rlkit.evaluation.players import AnyPolicy
from rlkit.evaluation.policy import Policy
from rlkit.samplers.chooser import Stop
from rlkit.samplers.pool import WorkerPool
from rlkit.samplers.shared_agent import pickled, shared_copy
from rlkit.samplers.watching import WatchedPulse


@dataclass(frozen=True)
class Evaluation:
    """For each episode, in the order of their seeds: its undiscounted return, its length, and the
    numbers in its last info."""

    returns: list[float]
    lengths: list[int]
    infos: list[dict[str, float]]

    @property
    def return_mean(self) -> float:
        return metrics.mean(self.returns)

    @property
    def return_std(self) -> float:
        return float(np.std(self.returns))

    def metric(self, key: str) -> list[float]:
        """An info key's value in each episode. A missing flag is 0, and a missing number NaN."""
        return metrics.values_of(key, self.infos)


def cases_for(episodes: int | Sequence[Case], seed: int) -> list[Case]:
    if not isinstance(episodes, list | tuple):
        first = checks.seed("seed", seed)
        return [Case(first + i) for i in range(checks.count("episodes", episodes))]
    if not episodes or not all(isinstance(case, Case) for case in episodes):
        raise UsageError("episodes must be a count, or a list of at least one Case(seed, options).")
    return list(episodes)


@checks.keywords
def evaluate(
    policy: AnyPolicy,
    env: EnvLike,
    episodes: int | Sequence[Case] = 100,
    *,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    vectorized: bool = False,
    preprocess: EnvLike | None = None,
    mask_key: str | None = None,
    stochastic: bool = False,
    workers: int = 0,
    timeout: float = 300.0,
    step_limit: int = 1_000_000,
    on_step: OnStep | None = None,
    stop: Stop | None = None,
) -> Evaluation:
    """Run episodes to their ends on a new env, leaving every random stream of the caller as it was.

    Args:
        policy: a trained policy or agent, which takes masks as it did in training; "random"; or a
            function of the observation and, if it wants them, `mask`, `info` and `env`.
        episodes: a count, of which the i-th is reset with `seed + i`; or the cases themselves.
        workers: processes to share the episodes, with the same result as none.
        step_limit: a longer episode is an error, since a greedy policy can walk in a circle for ever.
        on_step: called after every step. The episodes then run in this process.
        stop: once it is true, no more episodes are finished, and the result is short.
    """
    cases = cases_for(episodes, seed)
    workers = 0 if on_step else min(checks.count_or_zero("workers", workers), len(cases))
    policy = Policy(policy) if isinstance(policy, Agent) else policy
    masks, mask_key = (
        (policy.spec.masks, policy.spec.mask_key) if isinstance(policy, Policy) else (True, mask_key)
    )
    source = EnvSource(env, env_args, masks, mask_key, vectorized, preprocess, training=False)
    timeout = checks.limit("timeout", timeout)
    if workers and isinstance(policy, Policy):
        policy = Policy(copy.deepcopy(policy.agent).cpu())
    match = Match(policy, stochastic, checks.count("step_limit", step_limit))
    if workers:
        outcomes = _in_workers(match, source, cases, workers, timeout, stop)
    else:
        with (pulse := WatchedPulse()).timed(timeout):
            outcomes = match.play(source, cases, pulse, stop, on_step)
    returns, lengths, infos = zip(*outcomes, strict=True) if outcomes else ((), (), ())
    return Evaluation(list(returns), list(lengths), list(infos))


def _in_workers(
    match: Match, source: EnvSource, cases: list[Case], workers: int, timeout: float, stop: Stop | None
) -> list[Outcome]:
    job = shared_copy({"pickle": pickled("The policy", (match, cases, workers))})
    with ExitStack() as stack:
        pool = WorkerPool(source, [EvaluationWorker() for _ in range(workers)], timeout)
        stack.callback(pool.close)
        pool.call("load", job, may_import=True)
        seal(job)
        shares = pool.call("play", stop=stop)
    return [share[i] for i in range(len(shares[0])) for share in shares if i < len(share)]
