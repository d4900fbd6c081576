"""Short names for experiments, from the settings in which they differ."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Settings = Mapping[str, Any]

# Their values say what they are.
_BARE = ("algorithm", "env", "name")
_MOST_SETTINGS = 3


def labels_for(experiments: Sequence[Settings]) -> list[str]:
    """One for each table of flat settings. Where nothing differs it is the env, or else empty."""
    shared = [key for key in _differing(experiments) if not _follows_the_algorithm(key)]
    if "env" in shared or "mode" in shared:  # these follow from those
        shared = [key for key in shared if key not in ("workers", "inference", "python_only")]
    labels = []
    for settings in experiments:
        # An algorithm's defaults depend on the env too.
        peers = [other for other in experiments if _n_kinds([settings, other], ["algorithm", "env"]) == 1]
        keys = shared + [key for key in _differing(peers) if _follows_the_algorithm(key)]
        bare = [key for key in _BARE if key in keys]
        rest = [key for key in keys if key not in bare]
        needed = _needed(peers, bare, rest) if len(rest) > _MOST_SETTINGS else rest
        words = [_word(key, settings[key], experiments) for key in bare + needed if key in settings]
        words += [f"+{len(rest) - len(needed)} more"] if needed != rest else []
        labels.append(", ".join(filter(None, words)) or settings.get("env", ""))
    return labels


def _follows_the_algorithm(key: str) -> bool:
    """Whether each algorithm has it, or its default, for itself."""
    return key.startswith(("agent", "algo.", "algo_")) or key in ("n_envs", "horizon")


def _differing(experiments: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in experiments for key in settings)
    return [key for key in keys if _n_kinds(experiments, [key]) > 1]


def _n_kinds(experiments: Sequence[Settings], keys: list[str]) -> int:
    return len({repr([settings.get(key) for key in keys]) for settings in experiments})


def _needed(experiments: Sequence[Settings], given: list[str], keys: list[str]) -> list[str]:
    """Few of `keys` that, with those `given`, tell the experiments apart as well as all would."""
    chosen: list[str] = []
    while _n_kinds(experiments, given + chosen) < _n_kinds(experiments, given + keys):
        chosen.append(max(keys, key=lambda key: _n_kinds(experiments, [*given, *chosen, key])))
    return chosen


def _word(key: str, value: Any, experiments: Sequence[Settings]) -> str:
    others = [settings[key] for settings in experiments if isinstance(settings.get(key), type(value))]
    if isinstance(value, Path):
        value = value.relative_to(os.path.commonpath([other.parent for other in others]))
    elif isinstance(value, float) and len({f"{other:.3g}" for other in others}) == len(set(others)):
        value = f"{value:.3g}"
    elif key == "env_args":
        return ", ".join(arg for arg in value if not all(arg in other for other in others))
    return str(value) if key in _BARE else f"{key}={value}"
