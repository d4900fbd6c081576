"""Choosing the checkpoint to resume from, and checking that it belongs to the same run."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path

from rlkit.adapters import EnvSource
from rlkit.algos import Algo
from rlkit.checkpoints.contents import Checkpoint
from rlkit.config import classes
from rlkit.config.tables import flat_settings
from rlkit.errors import DamagedCheckpoint, UsageError, warn
from rlkit.key_values import parse_env_args
from rlkit.saving.description import versions


def latest_to_resume(folder: Path) -> Checkpoint:
    """Returns the latest intact checkpoint, or if there is none, the latest without verifying its shards.

    Checkpoints share their shards, so one damaged file can affect all of them.
    """
    try:
        with warnings.catch_warnings(record=True, action="always") as skipped:
            checkpoint = Checkpoint.read(folder, whole=True)
    except DamagedCheckpoint:
        return Checkpoint.read(folder)
    for warning in skipped:
        warn(str(warning.message))
    return checkpoint


def warn_of_changes(checkpoint: Checkpoint, config: Mapping[str, object]) -> None:
    """Warn about the settings and versions that differ from the checkpoint's."""
    saved = flat_settings(checkpoint.meta["config"]) | checkpoint.meta["versions"]
    current = _as_saved(config) | versions()
    changed = [
        key for key in current if key != "python_only" and saved.get(key, current[key]) != current[key]
    ]
    if changed:
        changes = ", ".join(f"{key} {saved[key]} -> {current[key]}" for key in changed)
        warn(f"Changed since the checkpoint: {changes}.")


def warn_of_overridden_env_args(checkpoint: Checkpoint, source: EnvSource) -> None:
    """What `set_attr` has set is restored after the envs are made, so it would hide a changed env arg."""
    saved = parse_env_args(checkpoint.meta["config"].get("env_args", ()))
    for name in (each.name for each in source.attributes.all()):
        if repr(source.settings.env_args.get(name)) != repr(saved.get(name)):
            warn(f"The env arg {name} is overridden by this run's set_attr. Call that again to change it.")


def require_the_same_run(
    checkpoint: Checkpoint, config: Mapping[str, object], algo: Algo, parts: Mapping[str, object]
) -> None:
    """Raise unless the run that `config` describes can resume from `checkpoint`."""
    saved, current = flat_settings(checkpoint.meta["config"]), _as_saved(config)
    # A subclass of the saved algorithm is allowed, because the user must have passed it on purpose.
    name = saved["algorithm"]
    if not (classes.is_instance(algo, name) if ":" in name else name == algo.name):
        raise UsageError(f"{checkpoint.path.parents[1]} is a run of {name}, not of {current['algorithm']}.")
    if unclaimed := sorted(checkpoint.state["parts"].keys() - parts.keys()):
        raise UsageError(
            f"The checkpoint has the parts {unclaimed}, which would be lost. Pass them again: "
            "to a Runner as callbacks=, stages= or opponent=, and to a RunFolder in parts=."
        )
    for key in getattr(algo, "fixed_for_a_run", ()):
        if saved.get(key, 1) != current.get(key, 1):
            raise UsageError(
                f"This run's replay was stored with {key} = {saved.get(key, 1)}, not {current.get(key, 1)}. "
                "Resume with that (ranks are torchrun's), or start a new run from it with --init."
            )


def _as_saved(config: Mapping[str, object]) -> dict[str, object]:
    """Flattens `config` after a round trip through JSON, so that tuples become lists as in a checkpoint."""
    return flat_settings(json.loads(json.dumps(config)))
