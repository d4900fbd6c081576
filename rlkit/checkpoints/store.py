"""A run's folder of checkpoints: their names, their scores, and which of them to keep."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from rlkit.errors import DamagedCheckpoint, UsageError, describe, warn
from rlkit.saving import file_format
from rlkit.saving.file_format import META, TENSORS
from rlkit.system import files

FOLDER = "checkpoints"
_NAME = re.compile(r"step_(\d+)(?:_(\d+))?")
# The kinds of score, from least to most reliable. Until every env has finished an episode, the mean return
# covers only short episodes.
_SCORES = _EARLY, _TRAINED, _EVALUATED = "early_return_mean", "return_mean", "eval_return_mean"


class Score(NamedTuple):
    task: str
    """From `scored_task`. Scores on different tasks are never compared."""
    kind: int
    """An index into `_SCORES`. A more reliable kind always outranks a less reliable one."""
    value: float


class _SavedScore(TypedDict):
    """A score as meta.json stores it."""

    of: str
    value: float


def listed(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, oldest first."""
    matches = {entry: _NAME.fullmatch(entry.name) for entry in folder.glob("step_*")}
    order = {entry: (int(match[1]), int(match[2] or 0)) for entry, match in matches.items() if match}
    return sorted(order, key=order.__getitem__)


def next_path(folder: Path, steps: int) -> Path:
    """Returns the path for a new checkpoint, with a suffix if there is already one for this step."""
    name = f"step_{steps:010d}"
    repeats = [
        int(path.name.removeprefix(name).lstrip("_") or 0)
        for path in listed(folder)
        if path.name.startswith(name)
    ]
    return folder / (f"{name}_{max(repeats) + 1}" if repeats else name)


def score_of(row: Mapping[str, float]) -> _SavedScore | None:
    """Returns a checkpoint's score from a row of the log, or None if the row has no finite mean return."""
    trained = _EARLY if row.get("even_episodes") == 0 else _TRAINED
    returns = {_EVALUATED: row.get(_EVALUATED, math.nan), trained: row.get(_TRAINED, math.nan)}
    finite = (_SavedScore(of=kind, value=value) for kind, value in returns.items() if math.isfinite(value))
    return next(finite, None)


def scored_task(config: Mapping[str, Any]) -> str:
    """Identifies the env and the opponent that a run with this config is scored on."""
    env_args = [] if config.get("eval_env") else list(config.get("env_args") or ())
    args = dict(text.partition("=")[::2] for text in [*env_args, *(config.get("eval_env_args") or ())])
    env, opponent = (config.get(f"eval_{key}") or config.get(key) for key in ("env", "opponent"))
    return repr((env, sorted(args.items()), opponent))


def _score_in(meta: Mapping[str, Any]) -> Score | None:
    if not (score := meta["score"]):
        return None
    return Score(scored_task(meta["config"]), _SCORES.index(score["of"]), float(score["value"]))


def scores(folder: Path) -> dict[Path, Score]:
    """Returns the scores of the checkpoints that have one, oldest first. Warns of a damaged meta.json."""
    by_path = {}
    for path in listed(folder):
        try:
            if score := _score_in(json.loads((path / META).read_bytes())):
                by_path[path] = score
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            if path.exists():  # otherwise a live run has just deleted it
                warn(f"{DamagedCheckpoint(path, describe(error))}. It may have been the best.")
    return by_path


def ranked(folder: Path) -> list[Path]:
    """Returns the checkpoints that have a score, from worst to best. Later tasks rank above earlier."""
    by_path = scores(folder)
    last_use = {score.task: i for i, score in enumerate(by_path.values())}
    return sorted(by_path, key=lambda path: (last_use[by_path[path].task], by_path[path]))


def candidates(path: Path) -> list[Path]:
    """Returns the checkpoints that `path` may refer to, with the preferred one last."""
    if file_format.is_archive(path):
        return [path]
    wants_best = path.name == "best" and not path.exists()
    if wants_best or path.name in (TENSORS, META):
        path = path.parent
    if not path.is_dir():
        raise UsageError(
            f"{path} is not a folder, nor a saved policy. Give a run folder, one of its checkpoints, or a "
            "whole file from policy.save."
        )
    if (path / META).exists() or (path / TENSORS).exists():
        return [path]
    folder = path / FOLDER if (path / FOLDER).is_dir() else path
    if paths := (ranked if wants_best else listed)(folder):
        return paths
    inner = next(path.glob(f"*/{FOLDER}"), None)
    fix = f"Give one of its runs, such as {inner.parent}" if inner else "Give a run that has saved one"
    raise UsageError(f"{path} holds no checkpoint{' with a score' * wants_best}. {fix}.")


class CheckpointStore:
    """A folder of checkpoints. It caches their scores and integrity checks, so that none is read twice."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known = set(listed(folder))
        self._scores = scores(folder)
        self._integrity: dict[Path, tuple[object, bool]] = {}
        """For each verified checkpoint: the `_stamp` of its files, and whether it was intact."""

    def add(self, path: Path, row: Mapping[str, float], config: Mapping[str, Any]) -> None:
        self._note_score(path, {"score": score_of(row), "config": config})
        self._known.add(path)
        self._integrity[path] = _stamp(path), True

    @property
    def latest_task(self) -> str | None:
        return self._scores[max(self._scores)].task if self._scores else None

    def best_evaluation(self, task: str) -> float:
        if not (best := self.best(task)):
            return -math.inf
        _, kind, value = self._scores[best]
        return value if _SCORES[kind] == _EVALUATED else -math.inf

    def prune(self, keep: int) -> None:
        """Delete all but the last `keep` checkpoints and each task's best. Known damaged ones are kept."""
        paths = listed(self.folder)
        if not self._known.issuperset(paths):  # some were saved by the `RunFolder` directly
            self._known, self._scores = set(paths), scores(self.folder)
        old = [path for path in paths[:-keep] if path in self._scores or self._is_intact(path)]
        tasks = {self._scores[path].task for path in old if path in self._scores}
        best = {self.best(task) for task in tasks}
        for path in old:
            if path not in best and self._integrity.get(path, (None, True))[1]:
                try:
                    files.remove_folder(path)
                except OSError as error:
                    warn(f"Cannot delete the old checkpoint {path} ({error.strerror}). Training goes on.")
                else:
                    self._known.discard(path)
                    self._scores.pop(path, None)
                    self._integrity.pop(path, None)

    def best(self, task: str) -> Path | None:
        """Returns the best intact checkpoint on `task`. Ties go to the latest, as for RUN/best."""
        on_task = [path for path, score in self._scores.items() if score.task == task]
        ranked = sorted(on_task, key=lambda path: (self._scores[path], path.name), reverse=True)
        return next(filter(self._is_intact, ranked), None)

    def _is_intact(self, path: Path) -> bool:
        """Verifies the checkpoint once, and again only if its files change."""
        stamp = _stamp(path)
        if path not in self._integrity or self._integrity[path][0] != stamp:
            self._integrity[path] = stamp, False
            with suppress(UsageError, OSError):
                self._note_score(path, file_format.read(path)[0])
                self._integrity[path] = stamp, True
        return self._integrity[path][1]

    def _note_score(self, path: Path, meta: Mapping[str, Any]) -> None:
        if score := _score_in(meta):
            self._scores[path] = score


def _stamp(checkpoint: Path) -> object:
    """Returns the sizes and modification times of a checkpoint's files, to detect changes."""
    try:
        return [((stat := (checkpoint / name).stat()).st_size, stat.st_mtime_ns) for name in (META, TENSORS)]
    except OSError:
        return None
