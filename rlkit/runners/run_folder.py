"""The folder that holds one run."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rlkit import checks
from rlkit.agents import NetworkAgent
from rlkit.algos import Algo
from rlkit.buffers import Shard
from rlkit.checkpoints import contents, file_format, store
from rlkit.checkpoints.contents import Checkpoint
from rlkit.checkpoints.resuming import latest_to_resume, require_the_same_run, warn_of_changes
from rlkit.config import trust
from rlkit.config.tables import describe_run, read_table, to_toml
from rlkit.errors import UsageError, warn
from rlkit.runners.curriculum import Curriculum
from rlkit.runners.folder_lock import FolderLock, make_fresh_folder
from rlkit.runners.learner import Learner
from rlkit.runners.log_file import set_aside
from rlkit.runners.loggers import CsvLogger
from rlkit.runners.tracker import Tracker
from rlkit.samplers import Sampler
from rlkit.system import files, signals
from rlkit.system.files import PathLike

CONFIG, PROGRESS, SUMMARY = "config.toml", "progress.csv", "summary.json"
# How long a save still waits for the state of the envs after a signal, since one of them may be stuck.
_PATIENCE_SECONDS = 3.0


def check_unused(path: PathLike) -> Path:
    """`path` made absolute, unless it already holds a run."""
    path = Path(path).expanduser()
    held = [name for name in (CONFIG, PROGRESS, SUMMARY) if os.path.lexists(path / name)]
    if held or any((path / store.FOLDER).glob("*")):
        raise UsageError(
            f"{path} already holds a run (it has {[*held, store.FOLDER][0]}). "
            "Choose another run folder, or go on with that run (rlkit resume, or resume=True)."
        )
    return path.absolute()


def is_config_of_a_run(path: Path) -> bool:
    folder = path.parent
    return path.name == CONFIG and bool((folder / PROGRESS).exists() or store.listed(folder / store.FOLDER))


def recorded_settings(run: PathLike) -> dict[str, Any]:
    """The table in a run's config.toml. Empty if there is none."""
    path = Path(run).expanduser() / CONFIG
    return read_table(path) if path.exists() else {}


class RunFolder:
    """Holds a run's folder against all other writers until it is closed, and writes the run's files.

    If the folder is renamed, `path` follows it. If it is deleted, `path` becomes a fresh one beside it.

    Args:
        path: a folder that holds no run. Default: a fresh one under runs/, named for the env and the time.
        resume: go on with the run in `path`: load its latest sound checkpoint, and cut the log back to it.
        parts: further objects to save and load, by name, each with `state_dict` and `load_state_dict`.
        tags: your own versions. A checkpoint records them, and resuming with others is an error.
        settings: the stock runner's entries for config.toml. Without them it is marked as a custom runner's.
        learner: the stock runner's, through which all ranks are saved and loaded.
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
        learner: Learner | None = None,
    ) -> None:
        self._learner = learner or Learner(sampler, algo)
        self.sampler, self._agent, self._algo = sampler, agent, algo
        self._parts, self._tags = dict(parts or {}), checks.tags("tags", tags or {})
        self.resumed_from: Path | None = None
        folder = _run_to_resume(path) if resume else _new_folder(path, sampler.source.name)
        self._lock = FolderLock(folder, self._furnish)
        self._left_as: tuple[set[str], int] | None = None
        self._saved: tuple[Path, int, int] | None = None
        """The last checkpoint, with its steps and updates."""
        self._config = self._describe(settings)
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
                    f"{self.path} has {free / 2**30:.1f} GiB free. Make room, or the saves will fail."
                )
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> Path:
        """Where the run is now. Ask again for each write."""
        return self._lock.locate()

    @property
    def steps(self) -> int:
        """Of the whole run so far."""
        return self._learner.steps

    @property
    def progress_csv(self) -> Path:
        return self.path / PROGRESS

    @property
    def checkpoints(self) -> Path:
        return self.path / store.FOLDER

    @property
    def current_checkpoint(self) -> Path | None:
        """The one that was saved or resumed from, if it is still there and nothing was trained since."""
        if self._saved and self._saved[1:] == (self.steps, self._algo.updates):
            path = self.checkpoints / self._saved[0].name
            return path if path.exists() else None
        return None

    def open(self) -> None:
        """Take the folder again after `close`."""
        if self._lock.is_held:
            return
        self._lock.acquire()
        if self._left_as:
            saved, log_size = self._left_as
            try:
                if self._saved_names() - saved:
                    raise UsageError(
                        f"Another run has written to {self.path} meanwhile. Resume it with a new runner."
                    )
                if self._log_size() != log_size:  # by an edit, or by a run that was killed before it saved
                    with suppress(OSError):
                        CsvLogger(self.progress_csv).cut_after(self.steps)
            except BaseException:
                self._lock.release()
                raise

    def close(self) -> None:
        if self._lock.is_held:
            with suppress(OSError):
                self._left_as = self._saved_names(), self._log_size()
            self._lock.release()

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write_config(self, settings: Mapping[str, Any] | None) -> None:
        """Record every resolved setting of sampler, agent and algo, and these."""
        self._config = self._describe(settings)
        trust.note_own(self._config)
        files.replace_file(self.path / CONFIG, to_toml(self._config))

    def write_summary(self, summary: Mapping[str, Any] | None) -> None:
        """None, as training goes on, removes one that would no longer be true."""
        if summary is None:
            (self.path / SUMMARY).unlink(missing_ok=True)
        else:
            files.replace_file(self.path / SUMMARY, json.dumps(summary, indent=1).encode() + b"\n")

    def save_checkpoint(self, row: Mapping[str, float] | None = None) -> Path:
        """Add a checkpoint of everything as it is now. The log's `row` gives it a score.

        Ctrl-C and other stopping signals wait until it is written. If the sampler fails meanwhile, the
        checkpoint is written without the envs' episodes before the error is raised.
        """
        with signals.held() as hold:
            try:
                with hold.impatient(_PATIENCE_SECONDS):
                    sampler_state = self._learner.sampler_state()
            except signals.GaveUp:
                sampler_state = self._learner.sampler_state()  # it has closed, and asks no env this time
            except Exception:
                self._write_checkpoint(row, self._learner.sampler_state())
                raise
            return self._write_checkpoint(row, sampler_state)

    def _write_checkpoint(self, row: Mapping[str, float] | None, sampler_state: dict[str, Any]) -> Path:
        meta = {
            "steps": self.steps,
            "score": store.score_of(row or {}),
            "tags": self._tags,
            "config": self._config,
            **contents.describe_agent(self._agent),
        }
        contents.note_as_own(meta)
        while True:
            folder = self.checkpoints
            if self._saved and self._saved[0].parent != folder:
                # Their old paths may name another run's files by now.
                for shard in _shards_in(self._trained_state()):
                    shard.path = None
            state = self._trained_state() | {"sampler": sampler_state}
            try:
                if folder == self.checkpoints:
                    folder.mkdir(exist_ok=True)
                    path = store.next_path(folder, self.steps)
                    file_format.write(path, meta, state)
                    self._saved = path, self.steps, self._algo.updates
                    return path
            except OSError:
                if folder == self.checkpoints:  # or else it was moved during the save, which is done again
                    raise

    def _trained_state(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return {"agent": self._agent.state_dict(), "algo": self._algo.state_dict(), "parts": parts}

    def _saved_names(self) -> set[str]:
        return {path.name for path in store.listed(self.checkpoints)}

    def _log_size(self) -> int:
        return self.progress_csv.stat().st_size if self.progress_csv.exists() else 0

    def _furnish(self, fresh_folder: Path) -> None:
        files.replace_file(fresh_folder / CONFIG, to_toml(self._config))

    def _describe(self, settings: Mapping[str, Any] | None) -> dict[str, Any]:
        tags = [f"{key}={value}" for key, value in self._tags.items()]
        config = describe_run(self.sampler, self._agent, self._algo, {**(settings or {}), "tags": tags})
        if settings is None or config.pop("has_own_runner", False):
            config["python_only"] = [*config.get("python_only", ()), "runner"]
        return config

    def _describe_parts(self) -> dict[str, Any]:
        return describe_run(self.sampler, self._agent, self._algo, {})

    def _resume(self) -> None:
        files.remove_leftovers(self.checkpoints)
        if found := store.listed(self.checkpoints):
            checkpoint = latest_to_resume(self.checkpoints)
            self._restore(checkpoint)
            self.resumed_from = checkpoint.path
            self._saved = checkpoint.path, self.steps, self._algo.updates
            for damaged in found[found.index(checkpoint.path) + 1 :]:
                damaged.rename(damaged.with_name(f"damaged_{damaged.name}_{time.time_ns()}"))
        elif _has_trained(self.path):
            raise UsageError(
                f"{self.path} holds a run whose checkpoints are gone, so it cannot go on. "
                f"To start it again, delete its {SUMMARY}."
            )
        try:
            if not found and self.progress_csv.exists():
                old_log = set_aside(self.progress_csv, "dropped").name
                warn(f"{self.path} has no checkpoint, so the run starts again. Its log is kept as {old_log}.")
            CsvLogger(self.progress_csv).cut_after(self.steps)
        except OSError as error:
            raise UsageError(
                f"Cannot take {self.progress_csv} back to the checkpoint: {error.strerror}. "
                "If another program has it open, close that and resume again."
            ) from None

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Refuses what does not fit before it loads anything, and warns of what will differ."""
        state, agent = checkpoint.state, self._agent
        require_the_same_run(checkpoint, self._describe_parts(), self._algo, self._parts)
        checkpoint.load_into(agent, self._tags)
        agent.seed = checkpoint.meta["agent"]["seed"]
        agent.settings = replace(agent.settings, seed=agent.seed)
        self._learner.load_algo(state["algo"])
        for name, part in self._parts.items():
            if name in state["parts"]:
                part.load_state_dict(state["parts"][name])
            else:
                warn(f"The checkpoint has no part {name!r}, which starts afresh.")
        if n_restarted := self._learner.load_sampler(state["sampler"]):
            n_envs = self.sampler.n_envs * self._learner.n_ranks
            warn(f"{n_restarted} of {n_envs} envs could not be replayed, and start anew.")
            for part in self._parts.values():
                if isinstance(part, Tracker | Curriculum):
                    part.note_new_envs()
        elif state["sampler"]["cut_short"]:
            warn("The last batch was cut short, so this will differ from an unbroken run.")
        warn_of_changes(checkpoint, self._describe_parts())


def _shards_in(state: Any) -> Iterator[Shard]:
    if isinstance(state, Shard):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _shards_in(part)


def _has_trained(run: Path) -> bool:
    """By its summary. One that is damaged still shows that the run came to an end."""
    try:
        return bool(json.loads((run / SUMMARY).read_bytes())["updates"])
    except (OSError, ValueError, LookupError, TypeError):
        return (run / SUMMARY).exists()


def _new_folder(path: PathLike | None, env_name: str) -> Path:
    folder = Path("runs").absolute() if path is None else check_unused(path)
    name = re.sub(r"[^\w-]+", "-", env_name).strip("-") + time.strftime("-%Y%m%d-%H%M%S")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return make_fresh_folder(folder, name) if path is None else folder
    except OSError as error:
        raise UsageError(f"Cannot make the run folder {folder}: {error.strerror}. Choose another.") from None


def _run_to_resume(path: PathLike | None) -> Path:
    folder = Path(path or "").expanduser()
    if path is None or not ((folder / CONFIG).exists() or store.listed(folder / store.FOLDER)):
        raise UsageError(f"There is no run to resume in {path}. Give the folder that has its {CONFIG}.")
    return folder.absolute()
