"""Evaluating a policy over whole episodes."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.heartbeat import Stop, WatchedHeartbeat
from rlkit.adapters.matches import OPPONENT_RETURN, RESULTS
from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.agents import Agent
from rlkit.agents.opponents import require_same_preprocessing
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

# The approximate size of a case and its outcome, with a few numbers in the info.
_BYTES_PER_EPISODE = 600
_TIMEOUT = SamplerSettings.timeout


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, length and the numbers in its last info, in the order of seeds."""

    returns: list[float]
    """The sum of each episode's rewards."""
    lengths: list[int]
    """The steps of each episode."""
    infos: list[dict[str, float]]
    """The numbers in each episode's last info."""
    cut: list[bool] = field(default_factory=list)
    """Whether each episode was cut off at the step limit. Its return is then the return up to the cut."""
    stalled: list[bool] = field(default_factory=list)
    """Whether each episode was cut and gained nothing in its second half. It may have postponed costs."""

    @property
    def cut_episodes(self) -> int:
        """How many episodes were cut off at the step limit."""
        return sum(self.cut)

    @property
    def return_mean(self) -> float:
        """The mean of `returns`."""
        return metrics.mean(self.returns)

    @property
    def return_std(self) -> float:
        """The standard deviation of `returns`."""
        return float(np.std(self.returns))

    @property
    def results(self) -> dict[str, float]:
        """For games against an opponent: `win_rate`, `draw_rate` and `loss_rate`. Otherwise empty."""
        has_results = any(info.keys() >= {*RESULTS, OPPONENT_RETURN} for info in self.infos)
        return {f"{key}_rate": metrics.mean(self.metric(key)) for key in RESULTS} if has_results else {}

    def metric(self, key: str) -> list[float]:
        """An info key's value in each episode. A missing flag is 0, and a missing number NaN."""
        return metrics.values_of(key, self.infos)


def episode_count(name: str, value: object, policies: int = 1) -> int:
    """Checks that `value` is a count, and that so many results per policy fit in memory."""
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
    env_args: Mapping[str, object] | None = None,
    vectorized: bool = False,
    preprocess: EnvLike | None = None,
    mask_key: str | None = None,
    opponent: AnyPolicy | Literal["self"] | None = None,
    seats: Sequence[str] | None = None,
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
    """Play whole episodes on new envs, without changing any of the caller's random states.

    Args:
        policy: a trained policy or agent, which uses masks as it did in training; "random"; or a
            function of the observation and, optionally, `mask`, `info` and `env`.
        env: an id or a factory; or a `DeviceSampler`, whose env is then borrowed to evaluate an agent.
        episodes: a count, where episode i is reset with `seed + i`; or a list of `Case`s.
        preprocess: a wrapper for the env. Default: the one that the policy trained with. "none" disables it.
        opponent: in a game, who plays the other seats: a policy, which samples its actions; a function;
            "random"; or "self" for a team. Default: "random" if the seats compete, and otherwise "self".
        seats: in a game, the agents that the policy plays. Default: those that it was trained for, or else
            one seat at a time, in turn.
        workers: the number of processes to split the episodes between. It does not affect the result.
        n_envs: how many episodes a trained policy plays side by side in each process. Default: up to 64,
            if that is faster and copies of the env behave the same. With 1, only one env is ever made.
            A tensor env is made once, with this many envs, and is then reset as a whole.
        step_limit: an episode is cut after this many steps, because a greedy policy can loop for ever.
            Default: several times `longest_episode`, or without that 100,000; and never less than
            5,000 or the env's own time limit.
        longest_episode: the longest training episode, in steps. Default: the one that a loaded policy has.
        on_step: called after every step. The episodes then run in this process, one after another.
        on_cut: called with the limit for each episode that is cut. Default: warn the first time,
            unless `step_limit` is given.
        stop: once it returns true, unfinished episodes are dropped and the result has fewer episodes.
        kept: a cache that keeps a tensor env open for the next call on the same env.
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
    # A tensor env resets all its sub-envs together, so episodes cannot have separate seeds or options.
    can_play_on_device = not (workers or on_step or isinstance(episodes, list | tuple))
    is_plain_policy = isinstance(policy, Policy) and policy.acts_as_its_agent
    agent = cast(Policy, policy).agent if can_play_on_device and is_plain_policy else None
    if isinstance(env, DeviceSampler) and env.spec.game:  # its envs have no room for an opponent
        env_args, preprocess = env.settings.env_args, env.settings.preprocess
        env = env.source.env
    if isinstance(env, Sampler):
        options: dict[str, object] = {
            "env_args": env_args,
            "vectorized": vectorized,
            "preprocess": preprocess,
        }
        options |= {"mask_key": mask_key, "n_envs": n_envs, "timeout": timeout != _TIMEOUT}
        _refuse_for_a_sampler(
            env, options | {"workers": workers, "on_step": on_step, "opponent": opponent, "seats": seats}
        )
        if agent is None:
            raise UsageError(
                "A sampler's env plays a count of episodes with an agent. For any other policy, or for a "
                "list of cases, give the env's id or factory."
            )
        limit = replace(limit, longest_episode=limit.longest_episode or env.longest_episode)
        return _to_evaluation(play_on_device(agent, env, len(cases), seed, stochastic, limit, hooks))
    masks, mask_key = (
        (policy.spec.masks, policy.spec.mask_key) if isinstance(policy, Policy) else (True, mask_key)
    )
    if preprocess is None and (trained := spec_of(policy)):
        require_same_preprocessing(opponent, trained.preprocess)
    preprocess = preprocessing_of(spec_of(policy) or spec_of(opponent), preprocess)
    if seats is None:
        seats = policy.spec.own_seats if isinstance(policy, Policy) else ()
    settings = EnvSettings(env_args or {}, preprocess, vectorized, masks, mask_key, seats=cast(Any, seats))
    source = EnvSource(env, settings, training=False)
    if (
        agent
        and opponent is None
        and n_envs
        and n_envs > 1
        and (sampler := sampler_for(source, min(n_envs, len(cases)), seed, timeout))
    ):
        with sampler:
            return _to_evaluation(play_on_device(agent, sampler, len(cases), seed, stochastic, limit, hooks))
    if workers and isinstance(policy, Policy):
        policy = copy.deepcopy(policy)
        policy.agent.cpu()
    job = EvaluationJob(policy, cases, stochastic, limit, n_envs, opponent)
    if workers:
        outcomes = _play_in_workers(job, source, workers, timeout, hooks)
    else:
        with (heartbeat := WatchedHeartbeat()).timed(timeout):
            outcomes = job.play(source, range(len(cases)), heartbeat, hooks, kept)
    return _to_evaluation(outcomes)


def _to_evaluation(outcomes: list[Outcome]) -> Evaluation:
    return Evaluation(*map(list, zip(*outcomes, strict=True))) if outcomes else Evaluation([], [], [])


def _refuse_for_a_sampler(sampler: Sampler, options: Mapping[str, object]) -> None:
    fix = "give the env's id or factory"
    if not isinstance(sampler, DeviceSampler):
        raise UsageError(f"Only a DeviceSampler lends its env. For a {type(sampler).__name__}, {fix}.")
    if names := [name for name, value in options.items() if value]:
        raise UsageError(f"A sampler's env is played as it is. Leave out {' and '.join(names)}, or {fix}.")


def _play_in_workers(
    job: EvaluationJob, source: EnvSource, workers: int, timeout: float, hooks: Hooks
) -> list[Outcome]:
    pickled_job = Tree({"pickle": pickled("The policy", job)})
    transport = ProcessTransport(workers, timeout)
    roles = [EvaluationWorker(range(i, len(job.cases), workers)) for i in range(workers)]
    with closing(Supervisor(transport, roles, source, timeout)) as supervisor:
        supervisor.set_up("load_job", transport.share(pickled_job), may_import=True)
        shards = supervisor.call("play", stop=hooks.stop)
    # After a stop, keep only the cases before the first missing one, so that outcome i belongs to case i.
    count = min(worker + workers * len(shard) for worker, shard in enumerate(shards))
    outcomes = [shards[i % workers][i // workers] for i in range(count)]
    for outcome in outcomes:
        if outcome.is_cut and hooks.on_cut:
            hooks.on_cut(outcome.length)
    return outcomes
