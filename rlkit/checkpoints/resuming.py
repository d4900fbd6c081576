"""Choosing the checkpoint that a run goes on from, and checking that it is still the same run."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.algos import Algo
from rlkit.checkpoints.contents import Checkpoint, versions
from rlkit.config import classes
from rlkit.config.tables import flat_settings
from rlkit.errors import DamagedCheckpoint, UsageError, warn


def latest_to_resume(folder: Path) -> Checkpoint:
    """Checkpoints share their shards, so one bad file may spoil all. Then the rest of the latest must do."""
    try:
        with warnings.catch_warnings(record=True, action="always") as skipped:
            checkpoint = Checkpoint.read(folder, whole=True)
    except DamagedCheckpoint:
        return Checkpoint.read(folder)
    for warning in skipped:
        warn(str(warning.message))
    return checkpoint


def warn_of_changes(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    """Name the settings and versions that differ from the checkpoint's."""
    before = flat_settings(checkpoint.meta["config"]) | checkpoint.meta["versions"]
    now = _as_saved(config) | versions()
    changed = [key for key in now if key != "python_only" and before.get(key, now[key]) != now[key]]
    if changed:
        changes = ", ".join(f"{key} {before[key]} -> {now[key]}" for key in changed)
        warn(f"Changed since the checkpoint: {changes}.")


def require_the_same_run(
    checkpoint: Checkpoint, config: Mapping[str, Any], algo: Algo, parts: Mapping[str, object]
) -> None:
    """`config` describes the run that is about to go on from the checkpoint."""
    before, now = flat_settings(checkpoint.meta["config"]), _as_saved(config)
    # A subclass may take over, as passing it is no accident.
    name = before["algorithm"]
    if not (classes.is_instance(algo, name) if ":" in name else name == algo.name):
        raise UsageError(f"{checkpoint.path.parents[1]} is a run of {name}, not of {now['algorithm']}.")
    if unclaimed := sorted(checkpoint.state["parts"].keys() - parts.keys()):
        raise UsageError(
            f"The checkpoint has the parts {unclaimed}, which would be lost. Pass them in parts=."
        )
    for key in getattr(algo, "fixed_for_a_run", ()):
        if before.get(key, 1) != now.get(key, 1):
            raise UsageError(
                f"This run's replay was stored with {key} = {before.get(key, 1)}, not {now.get(key, 1)}. "
                "Resume with that (ranks are torchrun's), or start a new run from it with --init."
            )


def _as_saved(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, and passed through JSON as a checkpoint's config has been, which turns tuples into lists."""
    return flat_settings(json.loads(json.dumps(config)))
