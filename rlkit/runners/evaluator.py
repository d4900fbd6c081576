"""Evaluation during training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rlkit import seeding
from rlkit.agents import Agent
from rlkit.errors import EnvError, WorkerError, warn
from rlkit.evaluation import evaluate, metrics
from rlkit.evaluation.evaluation import episode_count
from rlkit.evaluation.step_limits import CutWarning
from rlkit.runners.periodic import Multiples
from rlkit.samplers import Sampler
from rlkit.samplers.chooser import Stop


class Evaluator:
    """Evaluates the greedy policy at each multiple of `every_steps`, on a new env and the same seeds."""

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
    ) -> None:
        self._step_limit, self._n_envs = step_limit, n_envs
        self._sampler, self._agent, self._info_keys = sampler, agent, info_keys
        self._episodes = episode_count("eval_episodes", episodes) if every_steps else episodes
        self._workers = workers
        self._on_cut = None if step_limit else CutWarning("eval_step_limit (--eval-step-limit)")
        self._due = Multiples(every_steps, sampler.steps)

    def figures(self, stop: Stop | None = None) -> dict[str, float]:
        """For the log's row. Empty if no evaluation is due, or if `stop` ends it."""
        sampler, source = self._sampler, self._sampler.source
        if not self._due.passed(sampler.steps):
            return {}
        (seed,) = seeding.derive_seeds(sampler.seed, seeding.Stream.EVALUATION)
        options: dict[str, Any] = {
            "env_args": source.env_args,
            "vectorized": source.vectorized,
            "preprocess": source.preprocess or "none",
            "timeout": sampler.timeout,
            "step_limit": self._step_limit,
            "n_envs": self._n_envs,
            "longest_episode": sampler.longest_episode,
            "on_cut": self._on_cut,
        }
        try:
            result = evaluate(
                self._agent,
                source.env,
                self._episodes,
                seed=seed,
                workers=self._workers,
                stop=stop,
                **options,
            )
        except (EnvError, WorkerError) as error:
            if not sampler.restarts:
                raise
            warn(f"An evaluation was skipped, as the env is known to be flaky: {error}")
            return {}
        if len(result.returns) < self._episodes:
            return {}  # the episodes that ended first are not a fair sample
        # On a task without ends, the user's limit is the episode, and nothing can be put off beyond it.
        is_task_endless = self._step_limit and not sampler.has_ended_an_episode
        return {
            **{
                f"eval_{metrics.label(key)}_mean": metrics.mean(result.metric(key)) for key in self._info_keys
            },
            "eval_return_mean": result.return_mean,
            "eval_return_std": result.return_std,
            "eval_cut_episodes": result.cut_episodes,
            "eval_stalled_episodes": 0 if is_task_endless else sum(result.stalled),
        }


def without_stalled_evaluation(row: Mapping[str, float]) -> Mapping[str, float]:
    """`row`, with no evaluated return if an episode stalled: it is then no best, and meets no target.

    Where costs come at an episode's end, a policy that never gets there would beat every one that does.
    """
    return {**row, "eval_return_mean": math.nan} if row.get("eval_stalled_episodes") else row
