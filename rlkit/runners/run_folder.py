"""The folder that holds one run."""

import itertools
import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.agents import ActorCriticAgent
from rlkit.algos import Algo
from rlkit.errors import UsageError
from rlkit.runners import checkpoints, files
from rlkit.runners.config import describe_run, to_toml
from rlkit.samplers import Sampler

CONFIG, PROGRESS, SUMMARY = "config.toml", "progress.csv", "summary.json"

PathLike = str | os.PathLike[str]


def check_unused(path: PathLike) -> Path:
    """`path` made absolute, unless it already holds a run."""
    path = Path(path).expanduser()
    for name in (CONFIG, PROGRESS, SUMMARY, checkpoints.FOLDER):
        if os.path.lexists(path / name):
            raise _in_use(path, name)
    return path.absolute()


class RunFolder:
    """Claims a folder for a new run, and writes the run's files. It never takes one that holds a run.

    With no `path`, that is a fresh folder under runs/, named for the env and the time.
    """

    def __init__(
        self, sampler: Sampler, agent: ActorCriticAgent, algo: Algo, path: PathLike | None = None
    ) -> None:
        self._sampler, self._agent, self._algo = sampler, agent, algo
        if path is None:
            name = re.sub(r"[^\w-]+", "-", sampler.source.name).strip("-") + time.strftime("-%Y%m%d-%H%M%S")
            paths = (Path("runs", f"{name}-{n}" if n > 1 else name).absolute() for n in itertools.count(1))
            self.path = next(fresh for fresh in paths if not fresh.exists() and _claim(fresh))
        else:
            self.path = check_unused(path)
            if not _claim(self.path):
                raise _in_use(self.path, checkpoints.FOLDER)
        self.progress_csv = self.path / PROGRESS
        self.write_config()

    def write_config(self, **limits: Any) -> None:
        """Record every resolved setting, with the run's `steps`, `iterations` and `max_seconds`."""
        self._config = describe_run(self._sampler, self._agent, self._algo, limits)
        files.replace_file(self.path / CONFIG, to_toml(self._config))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.replace_file(self.path / SUMMARY, json.dumps(summary, indent=1).encode() + b"\n")

    def save_checkpoint(self) -> Path:
        """Add a checkpoint of the agent and the algo as they are now."""
        folder = self.path / checkpoints.FOLDER
        return checkpoints.write_checkpoint(
            folder, self._sampler.steps, self._agent, self._algo, self._config
        )


def _claim(path: Path) -> bool:
    """Of two processes that make the same folder, only one succeeds."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / checkpoints.FOLDER).mkdir()
    except OSError as error:
        if isinstance(error, FileExistsError) and path.is_dir():
            return False
        raise UsageError(f"Cannot make the run folder {path}: {error.strerror}. Choose another.") from None
    return True


def _in_use(path: Path, name: str) -> UsageError:
    return UsageError(
        f"{path} already holds a run (it has {name}). Choose another run folder, or move that one."
    )
