"""What a runner does now and then: evaluate, and save."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlkit import checks, seeding
from rlkit.agents import Agent
from rlkit.errors import EnvError, WorkerError, warn
from rlkit.evaluation import evaluate, metrics
from rlkit.runners import checkpoints
from rlkit.runners.run_folder import RunFolder
from rlkit.samplers import Sampler
from rlkit.samplers.chooser import Stop
from rlkit.system import files


class _Multiples:
    """Whether a count has passed another multiple. With no state to save, a resumed run keeps the beat."""

    def __init__(self, every: int | None, start: int) -> None:
        self._every, self._last = every, start

    def passed(self, count: int) -> bool:
        last, self._last = self._last, count
        return bool(self._every and count // self._every > last // self._every)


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
    ) -> None:
        self._sampler, self._agent, self._info_keys = sampler, agent, info_keys
        self._episodes, self._workers = episodes, workers
        self._due = _Multiples(every_steps, sampler.steps)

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


class Checkpointer:
    """Saves by time, steps or iterations, and at each best evaluation. Keeps the last few and the best."""

    def __init__(
        self,
        folder: RunFolder,
        every_seconds: float = 60.0,
        every_steps: int | None = None,
        every_iterations: int | None = None,
        keep: int = 3,
    ) -> None:
        self._folder, self._keep = folder, checks.count("keep", keep)
        self._every_seconds, self._every_iterations = every_seconds, every_iterations
        self._by_steps, self._saved_at = _Multiples(every_steps, folder.sampler.steps), time.monotonic()
        self._saved_steps = folder.sampler.steps if folder.resumed_from else None
        self.best_evaluation = checkpoints.best_evaluation(folder.checkpoints)

    def log(self, row: Mapping[str, float]) -> None:
        """Save if it is time. Call it after the loggers, so that a checkpoint is never ahead of the log."""
        evaluated = row.get("eval_return_mean", -math.inf)
        is_best, self.best_evaluation = evaluated > self.best_evaluation, max(self.best_evaluation, evaluated)
        by_steps = self._by_steps.passed(self._folder.sampler.steps)
        by_iterations = self._every_iterations and row["iteration"] % self._every_iterations == 0
        if is_best or by_steps or by_iterations or time.monotonic() - self._saved_at >= self._every_seconds:
            self.save(row)

    def save(self, row: Mapping[str, float] | None = None, prune: bool = True) -> Path:
        """Save now, unless this step has been saved. Gives the latest checkpoint."""
        folder = self._folder
        if folder.sampler.steps != self._saved_steps:
            folder.save_checkpoint(row)
            self._saved_steps, self._saved_at = folder.sampler.steps, time.monotonic()
        found = checkpoints.listed(folder.checkpoints)
        old = found[: -self._keep] if prune else []
        for path in set(old).difference(checkpoints.ranked(folder.checkpoints)[-1:]):
            files.remove_folder(path)
        return found[-1]
