"""Bringing a run's objects back to where a checkpoint has them."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlkit.agents import NetworkAgent
from rlkit.algos import Algo
from rlkit.errors import DamagedCheckpoint, UsageError, warn
from rlkit.runners import classes
from rlkit.runners.checkpoints import Checkpoint, versions
from rlkit.runners.config_tables import describe_run, flat_settings
from rlkit.runners.curriculum import Curriculum
from rlkit.runners.team import behind_proxy
from rlkit.runners.tracker import Tracker
from rlkit.samplers import Sampler
from rlkit.system import ranks


def latest_to_resume(folder: Path) -> Checkpoint:
    """Checkpoints share their pieces, so one bad file may spoil all. Then the rest of the latest must do."""
    try:
        with warnings.catch_warnings(record=True, action="always") as skipped:
            checkpoint = Checkpoint.read(folder, whole=True)
    except DamagedCheckpoint:
        return Checkpoint.read(folder)
    for warning in skipped:
        warn(str(warning.message))
    return checkpoint


def restore(
    checkpoint: Checkpoint,
    sampler: Sampler,
    agent: NetworkAgent,
    algo: Algo,
    parts: Mapping[str, Any],
    tags: Mapping[str, str],
) -> None:
    """Refuses what does not fit before it loads anything, and warns of what will differ."""
    meta, state = checkpoint.meta, checkpoint.state
    _require_the_same_run(checkpoint, _settings_of(sampler, agent, algo), algo, parts)
    checkpoint.load_into(agent, tags)
    agent.seed = meta["agent"]["seed"]
    agent.settings = replace(agent.settings, seed=agent.seed)
    algo.load_state_dict(state["algo"])
    for name, part in parts.items():
        if name in state["parts"]:
            part.load_state_dict(state["parts"][name])
        else:
            warn(f"The checkpoint has no part {name!r}, which starts afresh.")
    if begun_anew := sampler.load_state_dict(state["sampler"]):
        n_envs = sampler.n_envs * ranks.count()
        warn(f"{len(begun_anew)} of {n_envs} envs could not be replayed, and start anew.")
        for part in parts.values():
            if isinstance(part, Tracker | Curriculum):
                part.note_new_envs()
    elif state["sampler"]["cut_short"]:
        warn("The last batch was cut short, so this will differ from an unbroken run.")
    before = flat_settings(meta["config"]) | meta["versions"]
    now = _settings_of(sampler, agent, algo) | versions()
    changed = [key for key in now if key != "python_only" and before.get(key, now[key]) != now[key]]
    if changed:
        changes = ", ".join(f"{key} {before[key]} -> {now[key]}" for key in changed)
        warn(f"Changed since the checkpoint: {changes}.")


def _require_the_same_run(
    checkpoint: Checkpoint, now: Mapping[str, Any], algo: Algo, parts: Mapping[str, Any]
) -> None:
    before = flat_settings(checkpoint.meta["config"])
    # A subclass may take over, as passing it is no accident.
    name = before["algorithm"]
    if not (classes.is_instance(behind_proxy(algo), name) if ":" in name else name == algo.name):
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


def _settings_of(sampler: Sampler, agent: NetworkAgent, algo: Algo) -> dict[str, Any]:
    """Through JSON, as a checkpoint's have been."""
    return flat_settings(json.loads(json.dumps(describe_run(sampler, agent, algo, {}))))
