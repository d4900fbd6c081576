"""Measuring a policy over whole episodes."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.heartbeat import Stop, WatchedHeartbeat
from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.agents import Agent
from rlkit.buffers import Tree, require_memory
from rlkit.errors import UsageError
from rlkit.evaluation import metrics
from rlkit.evaluation.env_pool import EnvCache
from rlkit.evaluation.episodes import Case, Hooks, OnStep, Outcome
from rlkit.evaluation.job import EvaluationJob, EvaluationWorker
from rlkit.evaluation.on_device import play_on_device, sampler_for
from rlkit.evaluation.players import AnyPolicy, spec_of
from rlkit.evaluation.policy import Policy
from rlkit.evaluation.step_limits import CutWarning, OnCut, StepLimit
from rlkit.samplers import DeviceSampler, Sampler
from rlkit.samplers.settings import SamplerSettings
from rlkit.workers.pickling import pickled
from rlkit.workers.process_transport import ProcessTransport
from rlkit.workers.supervisor import Supervisor

# A case and its outcome, with a few numbers in its info.
_BYTES_PER_EPISODE = 600
_TIMEOUT = SamplerSettings.timeout


@dataclass(frozen=True)
class Evaluation:
    """For each episode, in the order of their seeds: its undiscounted return, its length, and the
    numbers in its last info."""

    returns: list[float]
    lengths: list[int]
    infos: list[dict[str, float]]
    cut: list[bool] = field(default_factory=list)
    """Whether it had not ended at the step limit. Its return is then the return so far."""
    stalled: list[bool] = field(default_factory=list)
    """Whether it was cut, and had gained nothing in its second half. It may owe costs that it has put off."""

    @property
    def cut_episodes(self) -> int:
        return sum(self.cut)

    @property
    def return_mean(self) -> float:
        return metrics.mean(self.returns)

    @property
    def return_std(self) -> float:
        return float(np.std(self.returns))

    def metric(self, key: str) -> list[float]:
        """An info key's value in each episode. A missing flag is 0, and a missing number NaN."""
        return metrics.values_of(key, self.infos)


def episode_count(name: str, value: Any, policies: int = 1) -> int:
    """`value` as a count, if the results of so many episodes fit in memory for each policy."""
    count = checks.count(name, value)
    require_memory(
        f"{count:,} episodes",
        {"their results": count * policies * _BYTES_PER_EPISODE},
        lambda share: f"Set {name} (--{name.replace('_', '-')}) to at most {int(count * share):,}.",
    )
    return count


def cases_for(episodes: int | Sequence[Case], seed: int, policies: int = 1) -> list[Case]:
    if not isinstance(episodes, list | tuple):
        first = checks.seed("seed", seed)
        return [Case(first + i) for i in range(episode_count("episodes", episodes, policies))]
    if not episodes or not all(isinstance(case, Case) for case in episodes):
        raise UsageError("episodes must be a count, or a list of at least one Case(seed, options).")
    return list(episodes)


@checks.keywords
def evaluate(
    policy: AnyPolicy,
    env: EnvLike | DeviceSampler,
    episodes: int | Sequence[Case] = 100,
    *,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    vectorized: bool = False,
    preprocess: EnvLike | None = None,
    mask_key: str | None = None,
    stochastic: bool = False,
    workers: int = 0,
    n_envs: int | None = None,
    timeout: float = _TIMEOUT,
    step_limit: int | None = None,
    longest_episode: int | None = None,
    on_step: OnStep | None = None,
    on_cut: OnCut | None = None,
    stop: Stop | None = None,
    kept: EnvCache | None = None,
) -> Evaluation:
    """Run episodes to their ends on new envs, leaving every random stream of the caller as it was.

    Args:
        policy: a trained policy or agent, which takes masks as it did in training; "random"; or a
            function of the observation and, if it wants them, `mask`, `info` and `env`.
        env: an id or a factory; or a `DeviceSampler`, on whose own env an agent then plays.
        episodes: a count, of which the i-th is reset with `seed + i`; or the cases themselves.
        preprocess: what wraps the env. Default: what a trained policy trained with. "none" is nothing.
        workers: processes to share the episodes, with the same result as none.
        n_envs: how many episodes a trained policy plays side by side in each process. Default: up to 64,
            if that is faster and copies of the env play alike. With 1, only one env is ever made.
            A tensor env is made once, with so many envs, and is then reset as a whole.
        step_limit: an episode is cut after this many steps, since a greedy policy can walk in a circle for
            ever. Default: several times `longest_episode`, or without that 100,000; and never less than
            5,000 or the env's own time limit.
        longest_episode: of training, in steps. A loaded policy knows its own.
        on_step: called after every step. The episodes then run in this process, one after another.
        on_cut: called with the limit for each episode that is cut. Default: a warning at the first,
            unless `step_limit` is given.
        stop: once it is true, no more episodes are finished, and the result is short.
        kept: keeps a tensor env open for the next call on the same env.
    """
    cases = cases_for(episodes, seed)
    workers = 0 if on_step else min(checks.count_or_zero("workers", workers), len(cases))
    n_envs = None if n_envs is None else checks.count("n_envs", n_envs)
    policy = Policy(policy) if isinstance(policy, Agent) else policy
    timeout = checks.limit("timeout", timeout)
    longest_episode = longest_episode or (policy.longest_episode if isinstance(policy, Policy) else None)
    limit = StepLimit(
        None if step_limit is None else checks.count("step_limit", step_limit),
        checks.count("longest_episode", longest_episode) if longest_episode else None,
    )
    hooks = Hooks(stop, on_step, on_cut or (None if step_limit else CutWarning()))
    # The envs of one instance are reset together, so no episode can have a seed or options of its own.
    fits_one_instance = not (workers or on_step or isinstance(episodes, list | tuple))
    is_stock = isinstance(policy, Policy) and policy.acts_as_its_agent
    agent = cast(Policy, policy).agent if fits_one_instance and is_stock else None
    if isinstance(env, Sampler):
        options: dict[str, Any] = {"env_args": env_args, "vectorized": vectorized, "preprocess": preprocess}
        options |= {"mask_key": mask_key, "n_envs": n_envs, "timeout": timeout != _TIMEOUT}
        _refuse_for_a_sampler(env, options | {"workers": workers, "on_step": on_step})
        if agent is None:
            raise UsageError(
                "A sampler's env plays a count of episodes with an agent. For any other policy, or for a "
                "list of cases, give the env's id or factory."
            )
        limit = replace(limit, longest_episode=limit.longest_episode or env.longest_episode)
        return _joined(play_on_device(agent, env, len(cases), seed, stochastic, limit, hooks))
    masks, mask_key = (
        (policy.spec.masks, policy.spec.mask_key) if isinstance(policy, Policy) else (True, mask_key)
    )
    preprocess = preprocessing_of(spec_of(policy), preprocess)
    source = EnvSource(
        env, EnvSettings(env_args or {}, preprocess, vectorized, masks, mask_key), training=False
    )
    if (
        agent
        and n_envs
        and n_envs > 1
        and (sampler := sampler_for(source, min(n_envs, len(cases)), seed, timeout))
    ):
        with sampler:
            return _joined(play_on_device(agent, sampler, len(cases), seed, stochastic, limit, hooks))
    if workers and isinstance(policy, Policy):
        policy = copy.deepcopy(policy)
        policy.agent.cpu()
    job = EvaluationJob(policy, cases, stochastic, limit, n_envs)
    if workers:
        outcomes = _in_workers(job, source, workers, timeout, hooks)
    else:
        with (heartbeat := WatchedHeartbeat()).timed(timeout):
            outcomes = job.play(source, range(len(cases)), heartbeat, hooks, kept)
    return _joined(outcomes)


def _joined(outcomes: list[Outcome]) -> Evaluation:
    return Evaluation(*map(list, zip(*outcomes, strict=True))) if outcomes else Evaluation([], [], [])


def _refuse_for_a_sampler(sampler: Sampler, options: Mapping[str, Any]) -> None:
    fix = "give the env's id or factory"
    if not isinstance(sampler, DeviceSampler):
        raise UsageError(f"Only a DeviceSampler lends its env. For a {type(sampler).__name__}, {fix}.")
    if given := [name for name, value in options.items() if value]:
        raise UsageError(f"A sampler's env is played as it is. Leave out {' and '.join(given)}, or {fix}.")


def _in_workers(
    job: EvaluationJob, source: EnvSource, workers: int, timeout: float, hooks: Hooks
) -> list[Outcome]:
    pickled_job = Tree({"pickle": pickled("The policy", job)})
    transport = ProcessTransport(workers, timeout)
    players = [EvaluationWorker(range(i, len(job.cases), workers)) for i in range(workers)]
    with closing(Supervisor(transport, players, source, timeout)) as supervisor:
        supervisor.set_up("load_job", transport.share(pickled_job), may_import=True)
        shares = supervisor.call("play", stop=hooks.stop)
    # After a stop, only the cases before the first that is missing, so that the i-th outcome is case i's.
    count = min(worker + workers * len(share) for worker, share in enumerate(shares))
    outcomes = [shares[i % workers][i // workers] for i in range(count)]
    for outcome in outcomes:
        if outcome.is_cut and hooks.on_cut:
            hooks.on_cut(outcome.length)
    return outcomes
