"""The names of a run's files, and finding, checking or making its folder."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

from rlkit.checkpoints import store
from rlkit.config.tables import read_table
from rlkit.errors import UsageError
from rlkit.runners.folder_lock import make_fresh_folder
from rlkit.system.files import PathLike

CONFIG, PROGRESS, SUMMARY = "config.toml", "progress.csv", "summary.json"


def check_unused(path: PathLike) -> Path:
    """Returns `path` as an absolute path. Raises UsageError if it already holds a run."""
    path = Path(path).expanduser()
    existing = [name for name in (CONFIG, PROGRESS, SUMMARY) if os.path.lexists(path / name)]
    if existing or any((path / store.FOLDER).glob("*")):
        raise UsageError(
            f"{path} already holds a run (it has {[*existing, store.FOLDER][0]}). "
            "Choose another run folder, or go on with that run (rlkit resume, or resume=True)."
        )
    return path.absolute()


def is_config_of_a_run(path: Path) -> bool:
    folder = path.parent
    return path.name == CONFIG and bool((folder / PROGRESS).exists() or store.listed(folder / store.FOLDER))


def recorded_settings(run: PathLike) -> dict[str, Any]:
    """Returns the contents of a run's config.toml, or an empty dict if it has none."""
    path = Path(run).expanduser() / CONFIG
    return read_table(path) if path.exists() else {}


def has_trained(run: Path) -> bool:
    """Reads the run's summary. Even a damaged summary shows that the run reached an end."""
    try:
        return bool(json.loads((run / SUMMARY).read_bytes())["updates"])
    except (OSError, ValueError, LookupError, TypeError):
        return (run / SUMMARY).exists()


def new_folder(path: PathLike | None, env_name: str) -> Path:
    folder = Path("runs").absolute() if path is None else check_unused(path)
    name = re.sub(r"[^\w-]+", "-", env_name).strip("-") + time.strftime("-%Y%m%d-%H%M%S")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return make_fresh_folder(folder, name) if path is None else folder
    except OSError as error:
        raise UsageError(f"Cannot make the run folder {folder}: {error.strerror}. Choose another.") from None


def run_to_resume(path: PathLike | None) -> Path:
    folder = Path(path or "").expanduser()
    if path is None or not ((folder / CONFIG).exists() or store.listed(folder / store.FOLDER)):
        raise UsageError(f"There is no run to resume in {path}. Give the folder that has its {CONFIG}.")
    return folder.absolute()
