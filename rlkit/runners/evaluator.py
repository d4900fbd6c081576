"""Evaluation during training."""

from collections.abc import Sequence
from typing import Any

from rlkit import seeding
from rlkit.agents import Agent
from rlkit.errors import EnvError, WorkerError, warn
from rlkit.evaluation import evaluate, metrics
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
    ) -> None:
        self._step_limit = step_limit
        self._sampler, self._agent, self._info_keys = sampler, agent, info_keys
        self._episodes, self._workers = episodes, workers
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
            "preprocess": source.preprocess,
            "timeout": sampler.timeout,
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
        means = {f"eval_{key}_mean": metrics.mean(result.metric(key)) for key in self._info_keys}
        return means | {"eval_return_mean": result.return_mean, "eval_return_std": result.return_std}
