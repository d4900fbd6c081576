"""When a run saves, and which checkpoints it keeps."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rlkit import checks
from rlkit.errors import UsageError, warn
from rlkit.runners import checkpoint_format, checkpoints
from rlkit.runners.checkpoint_format import META, TENSORS
from rlkit.runners.periodic import Multiples
from rlkit.runners.run_folder import RunFolder
from rlkit.system import files, signals

_EVALUATED, _ = checkpoints.rank_of({"of": "eval_return_mean", "value": 0})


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
        self._by_steps, self._tried_at = Multiples(every_steps, folder.sampler.steps), time.monotonic()
        self._kept = _Kept(folder.checkpoints)

    @property
    def best_evaluation(self) -> float:
        """The best that a sound checkpoint has."""
        return self._kept.best_evaluation()

    def log(self, row: Mapping[str, float]) -> None:
        """Save if it is time. Call it after the loggers, so that a checkpoint is never ahead of the log.

        If the disk refuses, that is a warning, and the next save is tried when it is due.
        """
        by_steps = self._by_steps.passed(self._folder.sampler.steps)
        by_iterations = self._every_iterations and row["iteration"] % self._every_iterations == 0
        by_time = time.monotonic() - self._tried_at >= self._every_seconds
        try:
            has_moved = self._follow_the_folder()
            is_best = "eval_return_mean" in row and row["eval_return_mean"] > self.best_evaluation
            if is_best or by_steps or by_iterations or by_time or has_moved:
                self.save(row)
        except OSError as error:
            warn(
                f"No checkpoint was saved at step {self._folder.sampler.steps:,} ({error}). "
                "Training goes on, but will be lost unless a later save succeeds."
            )

    @signals.held()
    def save(self, row: Mapping[str, float] | None = None, prune: bool = True) -> Path:
        """Save now, unless nothing was trained since the last time. Gives the latest checkpoint."""
        if not (latest := self._folder.current_checkpoint):
            try:
                latest = self._folder.save_checkpoint(row)
            finally:
                self._tried_at = time.monotonic()
            self._follow_the_folder()
            self._kept.add(latest, row or {})
        if prune:
            self._follow_the_folder()
            self._kept.prune(self._keep)
        return latest

    def _follow_the_folder(self) -> bool:
        """Whether it has moved, which may have left the run without any checkpoint."""
        if has_moved := (folder := self._folder.checkpoints) != self._kept.folder:
            self._kept = _Kept(folder)
        return has_moved


class _Kept:
    """A folder's checkpoints. It remembers their scores and which are sound, to read none twice."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen = set(checkpoints.listed(folder))
        self._scores = checkpoints.scores(folder)
        self._verdicts: dict[Path, tuple[object, bool]] = {}

    def add(self, path: Path, row: Mapping[str, float]) -> None:
        self._note_score(path, checkpoints.score_of(row))
        self._seen.add(path)
        self._verdicts[path] = _stamp(path), True

    def best_evaluation(self) -> float:
        if not (best := self._best()):
            return -math.inf
        kind, value = self._scores[best]
        return value if kind == _EVALUATED else -math.inf

    def prune(self, keep: int) -> None:
        """Delete all but the latest few and the best sound one. Any that is found damaged stays."""
        found = checkpoints.listed(self.folder)
        if not self._seen.issuperset(found):  # some were saved by the `RunFolder` directly
            self._seen, self._scores = set(found), checkpoints.scores(self.folder)
        old = [path for path in found[:-keep] if path in self._scores or self._is_sound(path)]
        best = self._best() if old else None
        for path in old:
            if path != best and self._verdicts.get(path, (None, True))[1]:
                try:
                    files.remove_folder(path)
                except OSError as error:
                    warn(f"Cannot delete the old checkpoint {path} ({error.strerror}). Training goes on.")
                else:
                    self._seen.discard(path)
                    self._scores.pop(path, None)
                    self._verdicts.pop(path, None)

    def _best(self) -> Path | None:
        """Of equals the latest, as for RUN/best."""
        ranked = sorted(self._scores, key=lambda path: (self._scores[path], path.name), reverse=True)
        return next(filter(self._is_sound, ranked), None)

    def _is_sound(self, path: Path) -> bool:
        """It is read once, and again only if its files change."""
        stamp = _stamp(path)
        if path not in self._verdicts or self._verdicts[path][0] != stamp:
            self._verdicts[path] = stamp, False
            with suppress(UsageError, OSError):
                self._note_score(path, checkpoint_format.read(path)[0]["score"])
                self._verdicts[path] = stamp, True
        return self._verdicts[path][1]

    def _note_score(self, path: Path, score: Mapping[str, object] | None) -> None:
        if score:
            self._scores[path] = checkpoints.rank_of(score)


def _stamp(checkpoint: Path) -> object:
    try:
        return [((stat := (checkpoint / name).stat()).st_size, stat.st_mtime_ns) for name in (META, TENSORS)]
    except OSError:
        return None
