"""Learning curves from run folders: one for each experiment, over its seeds."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlkit.buffers import Array
from rlkit.config.run import Limits, RunnerSettings
from rlkit.config.tables import flat_settings
from rlkit.errors import UsageError, warn
from rlkit.runners import log_file
from rlkit.runners.run_folder import PROGRESS, recorded_settings

_SEEDS = ("seed", "agent.seed", "algo.seed")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {*_SEEDS, *Limits.declared(), "algo.planned_steps", "timeout", *RunnerSettings.declared()} - {
    "stages"
}
_POINTS = 500
Settings = Mapping[str, Any]

# Their values say what they are.
_BARE = ("algorithm", "env", "name")
_MAX_SETTINGS = 3


class Curve(NamedTuple):
    """The mean of some runs, between their least and their most."""

    label: str
    x: Array
    mean: Array
    least: Array
    most: Array


def curves(paths: Iterable[Path], x: str = "steps", y: str = "return_mean") -> list[Curve]:
    """One for each experiment, over the stretch that all of its runs cover."""
    groups: dict[str, tuple[dict[str, Any], list[Path]]] = {}
    seeds: set[tuple[str, str]] = set()
    for run in _runs_in(paths):
        settings, seed = _settings_of(run)
        if (repr(sorted(settings.items())), seed) in seeds:
            settings["name"] = run  # the same seed twice is no repeat, so something else differs
        seeds.add((key := repr(sorted(settings.items())), seed))
        groups.setdefault(key, (settings, []))[1].append(run)
    labels = labels_for([settings for settings, _ in groups.values()])
    return [_curve(label, runs, x, y) for label, (_, runs) in zip(labels, groups.values(), strict=True)]


def read_columns(run: Path, *names: str) -> Sequence[Array]:
    """Of the rows of a run's log that have a value in each, in the order of the first."""
    path = run / PROGRESS
    if len(header := log_file.read_header(path)) < 2 or "\0" in header[0]:
        raise UsageError(
            f"{path} does not begin with the names of its columns, but with {','.join(header)!r:.50}. "
            "Save it as CSV in UTF-8, with commas between the cells and points in the numbers."
        )
    every = ([row.get(name, math.nan) for name in names] for row in log_file.read_rows(path, names))
    points = [point for point in every if all(map(math.isfinite, point))]
    if not points:
        raise UsageError(f"{run} has no value of {names[-1]} yet.")
    return tuple(np.array(sorted(points)).T)


def _curve(label: str, runs: list[Path], x: str, y: str) -> Curve:
    series = [read_columns(run, x, y) for run in runs]
    start, end = max(xs[0] for xs, _ in series), min(xs[-1] for xs, _ in series)
    if start > end:
        raise UsageError(
            f"The runs {', '.join(map(str, runs))} cover no {x} in common. Leave out the short one."
        )
    if end < 0.75 * max(xs[-1] for xs, _ in series):
        short = runs[int(np.argmin([xs[-1] for xs, _ in series]))]
        warn(f"{short} ends at {end:,.0f} {x}, and so does the curve of its {len(runs)} seeds.")
    grid = series[0][0] if len(series) == 1 else np.unique(np.linspace(start, end, _POINTS))
    values = np.array([np.interp(grid, xs, ys) for xs, ys in series])
    label = (label or runs[0].name) + (f" ({len(runs)} seeds)" if len(runs) > 1 else "")
    return Curve(label, grid, values.mean(0), values.min(0), values.max(0))


def _runs_in(paths: Iterable[Path]) -> list[Path]:
    runs = []
    for path in paths:
        found = (
            [path]
            if (path / PROGRESS).is_file()
            else sorted(log.parent for log in path.glob(f"*/{PROGRESS}"))
        )
        if not found:
            raise UsageError(f"{path} is no run folder with a {PROGRESS}, and holds none.")
        runs += [run.resolve() for run in found]
    if not runs:
        raise UsageError("Name at least one run folder.")
    return list(dict.fromkeys(runs))


def _settings_of(run: Path) -> tuple[dict[str, Any], str]:
    """What tells experiments apart, and the seeds."""
    settings = flat_settings(recorded_settings(run))
    if "init" in settings:
        settings["init"] = "yes"  # each seed may have a first stage of its own
    if "python_only" in settings or not settings:
        # The config cannot tell two programs apart, so the folder's name must, less the seed at its end.
        settings["name"] = run.name.rstrip("0123456789-_") or run.parent.name
    seeds = repr([settings.get(key) for key in _SEEDS])
    return {key: value for key, value in settings.items() if key not in _INCIDENTAL}, seeds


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
        needed = _needed(peers, bare, rest) if len(rest) > _MAX_SETTINGS else rest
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
