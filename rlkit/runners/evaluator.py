"""Evaluation during training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlkit import seeding
from rlkit.adapters.heartbeat import Stop
from rlkit.adapters.source import EnvLike, EnvSource
from rlkit.agents import Agent
from rlkit.errors import EnvError, UsageError, WorkerError, warn
from rlkit.evaluation import evaluate, metrics
from rlkit.evaluation.evaluation import episode_count
from rlkit.evaluation.players import misfit
from rlkit.evaluation.step_limits import CutWarning
from rlkit.runners.learner import Learner
from rlkit.runners.stopping import Interval
from rlkit.samplers import DeviceSampler, Sampler


class Evaluator:
    """Evaluates the greedy policy at each multiple of `every_steps`, always on the same seeds.

    It plays new envs, made from `env` and `env_args`. By default these are the sampler's, and `env_args`
    alone override the sampler's. Given neither, in device mode it borrows the sampler's own env.
    In a game it plays `opponent`, as `evaluate` does.
    `Runner` passes its `learner`, so that the steps of all ranks are counted.
    """

    def __init__(
        self,
        sampler: Sampler,
        agent: Agent,
        every_steps: int | None,
        episodes: int = 20,
        workers: int = 0,
        info_keys: Sequence[str] = (),
        step_limit: int | None = None,
        n_envs: int | None = None,
        *,
        env: EnvLike | None = None,
        env_args: Mapping[str, object] | None = None,
        opponent: object = None,
        learner: Learner | None = None,
    ) -> None:
        self._step_counter = learner or sampler
        self._step_limit, self._n_envs, self._opponent = step_limit, n_envs, opponent
        self._sampler, self._agent, self._info_keys = sampler, agent, info_keys
        self._episodes = episode_count("eval_episodes", episodes) if every_steps else episodes
        self._workers, self._source = workers, evaluation_source(sampler.source, env, env_args or {})
        is_the_samplers = self._source is sampler.source
        self._lender = _lender_of(sampler, workers, n_envs) if every_steps and is_the_samplers else None
        # Check another env now, and not after the first stretch of training.
        if not is_the_samplers and (difference := misfit(agent, self._source.probe())):
            raise UsageError(f"The agent cannot act in the evaluation's env: there, {difference}.")
        self._on_cut = None if step_limit else CutWarning("eval_step_limit (--eval-step-limit)")
        self._interval = Interval(every_steps, self._step_counter.steps)

    def restart_interval(self) -> None:
        """Call this if the step count has jumped, as it does on resuming."""
        self._interval.passed(self._step_counter.steps)

    def figures(self, stop: Stop | None = None, is_in_a_stage: bool = False) -> dict[str, float]:
        """Returns evaluation metrics to log. Empty if no evaluation is due, or if `stop` interrupts it."""
        sampler, source = self._sampler, self._source
        if not self._interval.passed(self._step_counter.steps):
            return {}
        if self._lender and is_in_a_stage:
            warn("In device mode the only env is the stage's, so evaluations begin after the last stage.")
            return {}
        (seed,) = seeding.derive_seeds(sampler.seed, seeding.Stream.EVALUATION)
        options: dict[str, Any] = {
            "step_limit": self._step_limit,
            # Another env's episodes may be far longer than those of training.
            "longest_episode": sampler.longest_episode if source is sampler.source else None,
            "on_cut": self._on_cut,
            "stop": stop,
        }
        if not self._lender:
            options |= {
                "env_args": source.settings.env_args,
                "vectorized": source.settings.vectorized,
                "preprocess": source.settings.preprocess or "none",
                "timeout": sampler.settings.timeout,
                "n_envs": self._n_envs,
                "workers": self._workers,
                "opponent": self._opponent,
            }
        try:
            result = evaluate(self._agent, self._lender or source.env, self._episodes, seed=seed, **options)
        except (EnvError, WorkerError) as error:
            if self._lender or not sampler.settings.restarts:  # a borrowed env's failure closes the sampler
                raise
            warn(f"An evaluation was skipped, as the env is known to be flaky: {error}")
            return {}
        if len(result.returns) < self._episodes:
            return {}  # the episodes that ended first are a biased sample
        # If episodes never end, the user's step limit defines the episode, so a cut one has not stalled.
        is_task_endless = self._step_limit and not sampler.has_ended_an_episode
        return {
            **{
                f"eval_{metrics.label(key)}_mean": metrics.mean(result.metric(key)) for key in self._info_keys
            },
            **{f"eval_{key}": rate for key, rate in (result.results if sampler.spec.game else {}).items()},
            "eval_return_mean": result.return_mean,
            "eval_return_std": result.return_std,
            "eval_cut_episodes": result.cut_episodes,
            "eval_stalled_episodes": 0 if is_task_endless else sum(result.stalled),
        }


def evaluation_source(training: EnvSource, env: EnvLike | None, env_args: Mapping[str, object]) -> EnvSource:
    """Returns the envs to evaluate on. Without an `env`, `env_args` override those of training."""
    if env is None and not env_args:
        return training
    settings = training.settings
    if env is None:
        env, env_args = training.env, {**settings.env_args, **env_args}
    vectorized = settings.vectorized and env == training.env
    return EnvSource(env, replace(settings, env_args=env_args, vectorized=vectorized), training=False)


def _lender_of(sampler: Sampler, workers: int, n_envs: int | None) -> DeviceSampler | None:
    """Returns the sampler if evaluations borrow its env, and rejects settings that cannot apply then."""
    if not isinstance(sampler, DeviceSampler) or sampler.spec.game:
        return None
    if workers or n_envs not in (None, sampler.n_envs):
        raise UsageError(
            f"In device mode, evaluations run on the sampler's own {sampler.n_envs} envs. "
            f"Leave out {'eval_workers' if workers else 'eval_n_envs'}."
        )
    return sampler


def without_stalled_evaluation(row: Mapping[str, float]) -> Mapping[str, float]:
    """Returns `row`, with a NaN `eval_return_mean` if an episode stalled.

    Such an evaluation must not select the best checkpoint or meet a target return: if costs come at the end
    of an episode, a policy that never finishes would beat every policy that does.
    """
    return {**row, "eval_return_mean": math.nan} if row.get("eval_stalled_episodes") else row
