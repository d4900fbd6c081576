"""The folder that holds one run."""

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import filelock

from rlkit import checks
from rlkit.agents import NetworkAgent
from rlkit.algos import Algo
from rlkit.errors import UsageError, warn
from rlkit.runners import checkpoint_format, checkpoints
from rlkit.runners.config_tables import describe_run, read_table, to_toml
from rlkit.runners.loggers import CsvLogger
from rlkit.runners.resuming import latest_to_resume, restore
from rlkit.samplers import Sampler
from rlkit.system import files
from rlkit.system.files import PathLike

CONFIG, PROGRESS, SUMMARY = "config.toml", "progress.csv", "summary.json"


def check_unused(path: PathLike) -> Path:
    """`path` made absolute, unless it already holds a run."""
    path = Path(path).expanduser()
    held = [name for name in (CONFIG, PROGRESS, SUMMARY) if os.path.lexists(path / name)]
    if held or any((path / checkpoints.FOLDER).glob("*")):
        raise UsageError(
            f"{path} already holds a run (it has {[*held, checkpoints.FOLDER][0]}). "
            "Choose another run folder, or go on with that run (rlkit resume, or resume=True)."
        )
    return path.absolute()


def recorded_settings(run: PathLike) -> dict[str, Any]:
    """The table in a run's config.toml. Empty if there is none."""
    path = Path(run).expanduser() / CONFIG
    return read_table(path) if path.exists() else {}


class RunFolder:
    """Holds a run's folder against all other writers until it is closed, and writes the run's files.

    Args:
        path: a folder that holds no run. Default: a fresh one under runs/, named for the env and the time.
        resume: go on with the run in `path`: load its latest sound checkpoint, and cut the log back to it.
        parts: further objects to save and load, by name, each with `state_dict` and `load_state_dict`.
        tags: your own versions. A checkpoint records them, and resuming with others is an error.
        settings: the stock runner's entries for config.toml. Without them it is marked as a custom runner's.
    """

    @checks.keywords
    def __init__(
        self,
        sampler: Sampler,
        agent: NetworkAgent,
        algo: Algo,
        path: PathLike | None = None,
        *,
        resume: bool = False,
        parts: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.sampler, self._agent, self._algo = sampler, agent, algo
        self._parts, self._tags = dict(parts or {}), checks.tags("tags", tags or {})
        self.resumed_from: Path | None = None
        self.path = _run_to_resume(path) if resume else _new_folder(path, sampler.source.name)
        self.progress_csv, self.checkpoints = self.path / PROGRESS, self.path / checkpoints.FOLDER
        self._lock = filelock.FileLock(self.path / ".lock", thread_local=False)
        self._left_as: Any = None
        self.open()
        try:
            if resume:
                self._resume()
            else:
                check_unused(self.path)  # again, now that no one else can be starting here
                self.write_config(settings)
            self._config = self._describe(settings)
            self.checkpoints.mkdir(exist_ok=True)
            needed, free = getattr(algo, "checkpoint_bytes", 0), shutil.disk_usage(self.path).free
            if needed > free and not resume:
                warn(
                    f"Checkpoints will need {needed / 2**30:.1f} GiB with a full replay, and the disk of "
                    f"{self.path} has {free / 2**30:.1f} GiB free. The run ends when a save fails."
                )
        except BaseException:
            self.close()
            raise

    def open(self) -> None:
        """Take the folder again after `close`."""
        if self._lock.is_locked:
            return
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(
                f"{self.path} is being written by another run. Stop or close that one first."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write in the run folder {self.path}: {error.strerror}.") from None
        if self._left_as not in (None, self._marks()):
            self._lock.release()
            raise UsageError(
                f"Another run has written to {self.path} meanwhile. Resume it with a new runner."
            )

    def close(self) -> None:
        self._left_as = self._marks()
        self._lock.release()

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write_config(self, settings: Mapping[str, Any] | None) -> None:
        """Record every resolved setting of sampler, agent and algo, and these."""
        self._config = self._describe(settings)
        files.replace_file(self.path / CONFIG, to_toml(self._config))

    def write_summary(self, summary: Mapping[str, Any] | None) -> None:
        """None, as training goes on, removes one that would no longer be true."""
        if summary is None:
            (self.path / SUMMARY).unlink(missing_ok=True)
        else:
            files.replace_file(self.path / SUMMARY, json.dumps(summary, indent=1).encode() + b"\n")

    def save_checkpoint(self, row: Mapping[str, float] | None = None) -> Path:
        """Add a checkpoint of everything as it is now. The log's `row` gives it a score."""
        agent = self._agent
        meta = {
            "steps": self.sampler.steps,
            "score": checkpoints.score_of(row or {}),
            "tags": self._tags,
            "config": self._config,
            **checkpoints.describe_agent(agent),
        }
        state = {
            "agent": agent.state_dict(),
            "algo": self._algo.state_dict(),
            "sampler": self.sampler.state_dict(),
        }
        state["parts"] = {name: part.state_dict() for name, part in self._parts.items()}
        path = checkpoints.next_path(self.checkpoints, self.sampler.steps)
        checkpoint_format.write(path, meta, state)
        return path

    def _describe(self, settings: Mapping[str, Any] | None) -> dict[str, Any]:
        tags = [f"{key}={value}" for key, value in self._tags.items()]
        config = describe_run(self.sampler, self._agent, self._algo, {**(settings or {}), "tags": tags})
        return (
            config | {"python_only": [*config.get("python_only", ()), "runner"]}
            if settings is None
            else config
        )

    def _resume(self) -> None:
        files.remove_leftovers(self.checkpoints)
        if found := checkpoints.listed(self.checkpoints):
            checkpoint = latest_to_resume(self.checkpoints)
            restore(checkpoint, self.sampler, self._agent, self._algo, self._parts, self._tags)
            self.resumed_from = checkpoint.path
            for damaged in found[found.index(checkpoint.path) + 1 :]:
                damaged.rename(damaged.with_name(f"damaged_{damaged.name}_{time.time_ns()}"))
        elif (self.path / SUMMARY).exists() and json.loads((self.path / SUMMARY).read_bytes())["updates"]:
            raise UsageError(f"{self.path} holds a run whose checkpoints are gone, so it cannot go on.")
        elif self.progress_csv.exists():
            old_log = self.progress_csv.rename(self.path / f"progress_{time.time_ns()}.csv")
            warn(
                f"{self.path} has no checkpoint, so the run starts again. Its log is kept as {old_log.name}."
            )
        CsvLogger(self.progress_csv).cut_after(self.sampler.steps)

    def _marks(self) -> Any:
        """What any writer would change."""
        log_size = self.progress_csv.stat().st_size if self.progress_csv.exists() else None
        return checkpoints.listed(self.checkpoints), log_size


def _new_folder(path: PathLike | None, env_name: str) -> Path:
    folder = Path("runs").absolute() if path is None else check_unused(path)
    name = re.sub(r"[^\w-]+", "-", env_name).strip("-") + time.strftime("-%Y%m%d-%H%M%S")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for n in itertools.count(1) if path is None else ():
            with suppress(FileExistsError):
                (fresh := folder / (f"{name}-{n}" if n > 1 else name)).mkdir()
                return fresh
    except OSError as error:
        raise UsageError(f"Cannot make the run folder {folder}: {error.strerror}. Choose another.") from None
    return folder


def _run_to_resume(path: PathLike | None) -> Path:
    folder = Path(path or "").expanduser()
    if path is None or not ((folder / CONFIG).exists() or checkpoints.listed(folder / checkpoints.FOLDER)):
        raise UsageError(f"There is no run to resume in {path}. Give the folder that has its {CONFIG}.")
    return folder.absolute()
