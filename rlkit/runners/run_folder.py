"""The folder that holds one run."""

import copy
import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

from rlkit import checks
from rlkit.agents import NetworkAgent
from rlkit.algos import Algo
from rlkit.buffers import Shard
from rlkit.checkpoints import store
from rlkit.checkpoints.contents import Checkpoint
from rlkit.checkpoints.resuming import (
    latest_to_resume,
    require_the_same_run,
    warn_of_changes,
    warn_of_overridden_env_args,
)
from rlkit.config import trust
from rlkit.config.tables import describe_run, to_toml
from rlkit.errors import UsageError, warn
from rlkit.runners.curriculum import Curriculum
from rlkit.runners.folder_lock import FolderLock
from rlkit.runners.learner import Learner
from rlkit.runners.log_file import set_aside
from rlkit.runners.loggers import CsvLogger
from rlkit.runners.run_paths import (
    CONFIG,
    PROGRESS,
    SUMMARY,
    check_unused,
    has_trained,
    new_folder,
    run_to_resume,
)
from rlkit.runners.tracker import Tracker
from rlkit.samplers import Sampler
from rlkit.saving import description, file_format
from rlkit.system import files, signals
from rlkit.system.files import PathLike

# After a signal, a save waits only this long for the envs' state, because an env may be stuck.
_ENV_STATE_TIMEOUT_SECONDS = 3.0


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class RunFolder:
    """Locks a run's folder against other writers until it is closed, and writes the run's files.

    If the folder is renamed, `path` follows it. If it is deleted, `path` becomes a fresh one beside it.

    Args:
        path: a folder that holds no run. Default: a fresh one under runs/, named for the env and the time.
        resume: continue the run in `path` from its newest intact checkpoint, and cut the log back to it.
        parts: further objects to save and load, by name, each with `state_dict` and `load_state_dict`.
        tags: your own version labels. Checkpoints record them, and resuming with others is an error.
        settings: `Runner`'s entries for config.toml. Without them, the run is marked as a custom runner's.
        learner: passed by `Runner`, to save and load the state of all ranks.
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
        parts: Mapping[str, Stateful] | None = None,
        tags: Mapping[str, object] | None = None,
        settings: Mapping[str, object] | None = None,
        learner: Learner | None = None,
    ) -> None:
        self._learner = learner or Learner(sampler, algo)
        self.sampler, self._agent, self._algo = sampler, agent, algo
        self._parts, self._tags = dict(parts or {}), checks.tags("tags", tags or {})
        self.resumed_from: Path | None = None
        folder = run_to_resume(path) if resume else new_folder(path, sampler.source.name)
        self._lock = FolderLock(folder, self._populate)
        self._state_at_close: tuple[set[str], int] | None = None
        """The checkpoint names and the log's size when the folder was last closed."""
        self._last_checkpoint: tuple[Path, int, int] | None = None
        """The last checkpoint, with its steps and updates."""
        self._config = self._describe(settings)
        self.open()
        try:
            if resume:
                self._resume()
            else:
                check_unused(self.path)  # check again under the lock, in case another run just started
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
        """The folder's current path. Read it again before each write, because the folder may move."""
        return self._lock.locate()

    @property
    def config(self) -> dict[str, object]:
        """A copy of what config.toml holds."""
        return copy.deepcopy(self._config)

    @property
    def steps(self) -> int:
        """The env steps of the whole run so far."""
        return self._learner.steps

    @property
    def progress_csv(self) -> Path:
        """The path of the log."""
        return self.path / PROGRESS

    @property
    def checkpoints(self) -> Path:
        return self.path / store.FOLDER

    @property
    def current_checkpoint(self) -> Path | None:
        """The last checkpoint saved or resumed from, if it still exists and nothing was trained since."""
        if self._last_checkpoint and self._last_checkpoint[1:] == (self.steps, self._algo.updates):
            path = self.checkpoints / self._last_checkpoint[0].name
            return path if path.exists() else None
        return None

    def open(self) -> None:
        """Lock the folder again after `close`."""
        if self._lock.is_held:
            return
        self._lock.acquire()
        if self._state_at_close:
            saved, log_size = self._state_at_close
            try:
                if self._checkpoint_names() - saved:
                    raise UsageError(
                        f"Another run has written to {self.path} meanwhile. Resume it with a new runner."
                    )
                if self._log_size() != log_size:  # it was edited, or a run was killed before it saved
                    with suppress(OSError):
                        CsvLogger(self.progress_csv).cut_after(self.steps)
            except BaseException:
                self._lock.release()
                raise

    def close(self) -> None:
        """Release the lock. Leaving a `with` block does the same."""
        if self._lock.is_held:
            with suppress(OSError):
                self._state_at_close = self._checkpoint_names(), self._log_size()
            self._lock.release()

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write_config(self, settings: Mapping[str, object] | None) -> None:
        """Write config.toml, with `settings` and every resolved setting of the sampler, agent and algo."""
        self._config = self._describe(settings)
        schedules = trust.named_schedules(self._config)
        trust.note_own(self._config | schedules, [*trust.CODE_KEYS, *schedules])
        files.replace_file(self.path / CONFIG, to_toml(self._config))

    def write_summary(self, summary: Mapping[str, object] | None) -> None:
        """Write summary.json. Pass None when training continues, to delete the outdated summary."""
        if summary is None:
            (self.path / SUMMARY).unlink(missing_ok=True)
        else:
            files.replace_file(self.path / SUMMARY, json.dumps(summary, indent=1).encode() + b"\n")

    def save_checkpoint(self, row: Mapping[str, float] | None = None) -> Path:
        """Save the whole training state, and return the checkpoint's path. Its score is read from `row`.

        Ctrl-C and other stopping signals wait until it is written. If the sampler fails meanwhile, the
        checkpoint is written without the envs' episodes before the error is raised.
        """
        with signals.held() as hold:
            try:
                with hold.impatient(_ENV_STATE_TIMEOUT_SECONDS):
                    sampler_state = self._learner.sampler_state()
            except signals.GaveUp:
                sampler_state = self._learner.sampler_state()  # the sampler has closed, so it asks no env
            except Exception:
                self._write_checkpoint(row, self._learner.sampler_state())
                raise
            return self._write_checkpoint(row, sampler_state)

    def _write_checkpoint(self, row: Mapping[str, float] | None, sampler_state: Mapping[str, object]) -> Path:
        meta = {
            "steps": self.steps,
            "score": store.score_of(row or {}),
            "tags": self._tags,
            "config": self._config,
            **description.describe_agent(self._agent),
        }
        description.note_as_own(meta)
        while True:
            folder = self.checkpoints
            if self._last_checkpoint and self._last_checkpoint[0].parent != folder:
                # The folder has moved, so the shards' old paths may belong to another run.
                for shard in _shards_in(self._trained_state()):
                    shard.path = None
            state = self._trained_state() | {"sampler": sampler_state}
            try:
                if folder == self.checkpoints:
                    folder.mkdir(exist_ok=True)
                    path = store.next_path(folder, self.steps)
                    file_format.write(path, meta, state)
                    self._last_checkpoint = path, self.steps, self._algo.updates
                    return path
            except OSError:
                if folder == self.checkpoints:  # otherwise the folder moved during the save, so retry
                    raise

    def _trained_state(self) -> dict[str, object]:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return {"agent": self._agent.state_dict(), "algo": self._algo.state_dict(), "parts": parts}

    def _checkpoint_names(self) -> set[str]:
        return {path.name for path in store.listed(self.checkpoints)}

    def _log_size(self) -> int:
        return self.progress_csv.stat().st_size if self.progress_csv.exists() else 0

    def _populate(self, fresh_folder: Path) -> None:
        files.replace_file(fresh_folder / CONFIG, to_toml(self._config))

    def _describe(self, settings: Mapping[str, object] | None) -> dict[str, object]:
        tags = [f"{key}={value}" for key, value in self._tags.items()]
        config = describe_run(self.sampler, self._agent, self._algo, {**(settings or {}), "tags": tags})
        if own := ["runner"] if settings is None else config.pop("runner_python_only", []):
            config["python_only"] = [*config.get("python_only", ()), *own]
        return config

    def _describe_parts(self) -> dict[str, object]:
        return describe_run(self.sampler, self._agent, self._algo, {})

    def _resume(self) -> None:
        files.remove_leftovers(self.checkpoints)
        if checkpoints := store.listed(self.checkpoints):
            checkpoint = latest_to_resume(self.checkpoints)
            self._restore(checkpoint)
            self.resumed_from = checkpoint.path
            self._last_checkpoint = checkpoint.path, self.steps, self._algo.updates
            for damaged in checkpoints[checkpoints.index(checkpoint.path) + 1 :]:
                damaged.rename(damaged.with_name(f"damaged_{damaged.name}_{time.time_ns()}"))
        elif has_trained(self.path):
            raise UsageError(
                f"{self.path} holds a run whose checkpoints are gone, so it cannot go on. "
                f"To start it again, delete its {SUMMARY}."
            )
        try:
            if not checkpoints and self.progress_csv.exists():
                old_log = set_aside(self.progress_csv, "dropped").name
                warn(f"{self.path} has no checkpoint, so the run starts again. Its log is kept as {old_log}.")
            CsvLogger(self.progress_csv).cut_after(self.steps)
        except OSError as error:
            raise UsageError(
                f"Cannot take {self.progress_csv} back to the checkpoint: {error.strerror}. "
                "If another program has it open, close that and resume again."
            ) from None

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Checks that the checkpoint fits before loading anything, and warns of what will differ."""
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
        warn_of_overridden_env_args(checkpoint, self.sampler.source)


def _shards_in(state: object) -> Iterator[Shard]:
    if isinstance(state, Shard):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _shards_in(part)
