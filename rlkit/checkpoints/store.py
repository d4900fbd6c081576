"""A run's folder of checkpoints: their names, their scores, and which of them to keep."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlkit.checkpoints import file_format
from rlkit.checkpoints.file_format import META, TENSORS
from rlkit.errors import DamagedCheckpoint, UsageError, describe, warn
from rlkit.system import files

FOLDER = "checkpoints"
_NAME = re.compile(r"step_(\d+)(?:_(\d+))?")
# Least trusted first. Until every env has ended an episode, the mean is that of the short ones alone.
_SCORES = _EARLY, _TRAINED, _EVALUATED = "early_return_mean", "return_mean", "eval_return_mean"


Score = tuple[int, float]
"""Its kind and its value. Any score of a more trusted kind outranks the others."""


def listed(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, oldest first."""
    matches = {entry: _NAME.fullmatch(entry.name) for entry in folder.glob("step_*")}
    order = {entry: (int(match[1]), int(match[2] or 0)) for entry, match in matches.items() if match}
    return sorted(order, key=order.__getitem__)


def next_path(folder: Path, steps: int) -> Path:
    """One from the same step is kept, and the new one gets a suffix."""
    name = f"step_{steps:010d}"
    repeats = [
        int(path.name.removeprefix(name).lstrip("_") or 0)
        for path in listed(folder)
        if path.name.startswith(name)
    ]
    return folder / (f"{name}_{max(repeats) + 1}" if repeats else name)


def score_of(row: Mapping[str, float]) -> dict[str, Any] | None:
    """A checkpoint's score, from the log's row."""
    trained = _EARLY if row.get("even_episodes") == 0 else _TRAINED
    figures = {_EVALUATED: row.get(_EVALUATED, math.nan), trained: row.get(_TRAINED, math.nan)}
    return next(({"of": of, "value": value} for of, value in figures.items() if math.isfinite(value)), None)


def rank_of(score: Mapping[str, Any]) -> Score:
    return _SCORES.index(score["of"]), float(score["value"])


def scores(folder: Path) -> dict[Path, Score]:
    """Of the checkpoints that have one, oldest first. One whose meta.json is damaged is reported."""
    found = {}
    for path in listed(folder):
        try:
            if score := json.loads((path / META).read_bytes())["score"]:
                found[path] = rank_of(score)
        except (OSError, ValueError, LookupError, TypeError) as error:
            if path.exists():  # or else a run that is going on has just deleted it
                warn(f"{DamagedCheckpoint(path, describe(error))}. It may have been the best.")
    return found


def ranked(folder: Path) -> list[Path]:
    """Those that have a score, the best last."""
    found = scores(folder)
    return sorted(found, key=found.__getitem__)


def candidates(path: Path) -> list[Path]:
    """The likeliest to be meant is last."""
    wants_best = path.name == "best" and not path.exists()
    if wants_best or path.name in (TENSORS, META):
        path = path.parent
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder. Give a run folder, or one of its checkpoints.")
    if (path / META).exists() or (path / TENSORS).exists():
        return [path]
    folder = path / FOLDER if (path / FOLDER).is_dir() else path
    if found := (ranked if wants_best else listed)(folder):
        return found
    inner = next(path.glob(f"*/{FOLDER}"), None)
    fix = f"Give one of its runs, such as {inner.parent}" if inner else "Give a run that has saved one"
    raise UsageError(f"{path} holds no checkpoint{' with a score' * wants_best}. {fix}.")


class CheckpointStore:
    """A folder's checkpoints. It remembers their scores and which are sound, to read none twice."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen = set(listed(folder))
        self._scores = scores(folder)
        self._verdicts: dict[Path, tuple[object, bool]] = {}

    def add(self, path: Path, row: Mapping[str, float]) -> None:
        self._note_score(path, score_of(row))
        self._seen.add(path)
        self._verdicts[path] = _stamp(path), True

    def best_evaluation(self) -> float:
        if not (best := self._best()):
            return -math.inf
        kind, value = self._scores[best]
        return value if _SCORES[kind] == _EVALUATED else -math.inf

    def prune(self, keep: int) -> None:
        """Delete all but the latest few and the best sound one. Any that is found damaged stays."""
        found = listed(self.folder)
        if not self._seen.issuperset(found):  # some were saved by the `RunFolder` directly
            self._seen, self._scores = set(found), scores(self.folder)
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
                self._note_score(path, file_format.read(path)[0]["score"])
                self._verdicts[path] = stamp, True
        return self._verdicts[path][1]

    def _note_score(self, path: Path, score: Mapping[str, object] | None) -> None:
        if score:
            self._scores[path] = rank_of(score)


def _stamp(checkpoint: Path) -> object:
    try:
        return [((stat := (checkpoint / name).stat()).st_size, stat.st_mtime_ns) for name in (META, TENSORS)]
    except OSError:
        return None
