"""When a run saves, and which checkpoints it keeps."""

import operator
import time
from collections.abc import Mapping
from pathlib import Path

from rlkit import checks
from rlkit.checkpoints.store import CheckpointStore, scored_task
from rlkit.errors import warn
from rlkit.runners.run_folder import RunFolder
from rlkit.runners.stopping import Interval
from rlkit.system import signals


class Checkpointer:
    """Saves periodically and after each new best evaluation. Keeps the last `keep` and the best."""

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
        self._step_interval, self._last_attempt_time = Interval(every_steps, folder.steps), time.monotonic()
        self._store, self._task = CheckpointStore(folder.checkpoints), scored_task(folder.config)
        earlier_task = self._store.latest_task
        if earlier_task and earlier_task != self._task and (best := self._store.best(earlier_task)):
            warn(
                "The run is now scored on another env, or against another opponent, so its best checkpoint "
                f"is chosen anew. The earlier best is kept as {best}."
            )

    @property
    def best_evaluation(self) -> float:
        """The highest evaluation return of any undamaged checkpoint that was scored on the present task."""
        return self._store.best_evaluation(self._task)

    def log(self, row: Mapping[str, float]) -> None:
        """Save if a checkpoint is due. Call it after the loggers, so the log is never behind a checkpoint.

        A failed write only warns, and saving is tried again when the next checkpoint is due.
        """
        by_steps = self._step_interval.passed(self._folder.steps)
        by_iterations = self._every_iterations and row["iteration"] % self._every_iterations == 0
        by_time = time.monotonic() - self._last_attempt_time >= self._every_seconds
        try:
            has_moved = self._follow_folder()
            # Win rates soon stop rising, while the policy still improves. So among games a tie counts too.
            is_better = operator.ge if "eval_win_rate" in row else operator.gt
            is_best = "eval_return_mean" in row and is_better(row["eval_return_mean"], self.best_evaluation)
            if is_best or by_steps or by_iterations or by_time or has_moved:
                self.save(row)
        except OSError as error:
            warn(
                f"No checkpoint was saved at step {self._folder.steps:,} ({error}). "
                "Training goes on, but will be lost unless a later save succeeds."
            )

    @signals.held()
    def save(self, row: Mapping[str, float] | None = None, prune: bool = True) -> Path:
        """Save, unless nothing was trained since the last save. Returns the newest checkpoint."""
        if not (checkpoint := self._folder.current_checkpoint):
            try:
                checkpoint = self._folder.save_checkpoint(row)
            finally:
                self._last_attempt_time = time.monotonic()
            self._follow_folder()
            self._store.add(checkpoint, row or {}, self._folder.config)
        if prune:
            self._follow_folder()
            self._store.prune(self._keep)
        return checkpoint

    def _follow_folder(self) -> bool:
        """Returns whether the run folder has moved, which may have left the run without a checkpoint."""
        if has_moved := (folder := self._folder.checkpoints) != self._store.folder:
            self._store = CheckpointStore(folder)
        return has_moved
