"""When a run saves, and which checkpoints it keeps."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from rlkit import checks
from rlkit.runners import checkpoints
from rlkit.runners.periodic import Multiples
from rlkit.runners.run_folder import RunFolder
from rlkit.system import files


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
        self._by_steps, self._saved_at = Multiples(every_steps, folder.sampler.steps), time.monotonic()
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
