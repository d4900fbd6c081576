"""Reads learning curves from run folders, averages each experiment over its seeds, and labels it."""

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
from rlkit.evaluation import metrics
from rlkit.runners import log_file
from rlkit.runners.run_paths import PROGRESS, recorded_settings

_SEEDS = ("seed", "agent.seed", "algo.seed")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {*_SEEDS, *Limits.declared(), "algo.planned_steps", "timeout", *RunnerSettings.declared()}
_INCIDENTAL -= {"stages", "opponent", "league_size", "league_every_steps"}
# These change only what evaluations measure.
_OF_EVALUATIONS = {"eval_env", "eval_env_args", "eval_opponent"}
_POINTS = 500
Settings = Mapping[str, Any]

# A label shows these settings by value alone, because the value is self-explanatory.
_BARE = ("algorithm", "env", "name")
_MAX_SETTINGS = 3


class Curve(NamedTuple):
    """The mean over an experiment's runs, with their minimum (`least`) and maximum (`most`)."""

    label: str
    x: Array
    mean: Array
    least: Array
    most: Array


def curves(paths: Iterable[Path], x: str = "steps", y: str = "return_mean") -> list[Curve]:
    """Returns one curve per experiment, over the range of `x` that all of its runs cover."""
    groups: dict[str, tuple[dict[str, object], list[Path]]] = {}
    seeds: set[tuple[str, str]] = set()
    for run in _runs_in(paths):
        settings, seed = _settings_of(run, y)
        if (repr(sorted(settings.items())), seed) in seeds:
            settings["name"] = run  # with the same seed, the runs must differ in some unrecorded way
        seeds.add((key := repr(sorted(settings.items())), seed))
        groups.setdefault(key, (settings, []))[1].append(run)
    labels = labels_for([settings for settings, _ in groups.values()])
    return [_curve(label, runs, x, y) for label, (_, runs) in zip(labels, groups.values(), strict=True)]


def read_columns(run: Path, *names: str) -> Sequence[Array]:
    """Returns these columns of a run's log, sorted by the first. Skips rows that lack a finite value."""
    path = run / PROGRESS
    if len(header := log_file.read_header(path)) < 2 or "\0" in header[0]:
        raise UsageError(
            f"{path} does not begin with the names of its columns, but with {','.join(header)!r:.50}. "
            "Save it as CSV in UTF-8, with commas between the cells and points in the numbers."
        )
    rows = ([row.get(name, math.nan) for name in names] for row in log_file.read_rows(path, names))
    points = [point for point in rows if all(map(math.isfinite, point))]
    if not points:
        raise UsageError(f"{run} has no value of {names[-1]} yet.")
    return tuple(np.array(sorted(points)).T)


def _curve(label: str, runs: list[Path], x: str, y: str) -> Curve:
    series = [read_columns(run, x, y) for run in runs]
    names = ", ".join(map(str, runs))
    if not (span := _common_span(series)):
        raise UsageError(f"The runs {names} cover no {x} in common. Leave out the short one.")
    unbiased = [_without_biased_rows(run, x, y, *xy) for run, xy in zip(runs, series, strict=True)]
    if unbiased_span := _common_span(unbiased):
        series, span = unbiased, unbiased_span
    else:
        warn(f"{y} of {names} leans towards short episodes, because some envs had not ended one yet.")
    start, end = span
    if end < 0.75 * max(xs[-1] for xs, _ in series):
        short = runs[int(np.argmin([xs[-1] for xs, _ in series]))]
        warn(f"{short} ends at {end:,.0f} {x}, and so does the curve of its {len(runs)} seeds.")
    grid = series[0][0] if len(series) == 1 else np.unique(np.linspace(start, end, _POINTS))
    values = np.array([np.interp(grid, xs, ys) for xs, ys in series])
    label = (label or runs[0].name) + (f" ({len(runs)} seeds)" if len(runs) > 1 else "")
    return Curve(label, grid, values.mean(0), values.min(0), values.max(0))


def _common_span(series: Sequence[Sequence[Array]]) -> tuple[float, float] | None:
    """The range of x that all of the (x, y) series cover, if there is one."""
    if not all(len(xs) for xs, _ in series):
        return None
    start, end = max(xs[0] for xs, _ in series), min(xs[-1] for xs, _ in series)
    return (start, end) if start <= end else None


def _without_biased_rows(run: Path, x: str, y: str, xs: Array, ys: Array) -> Sequence[Array]:
    """Short episodes end first, so a mean over training episodes is biased until every env has ended one."""
    settings = recorded_settings(run)
    stats = "return", "length", *map(metrics.label, settings.get("info_keys", ()))
    if y not in (f"{name}_mean" for name in stats):
        return xs, ys
    counts = {"episodes", "even_episodes"} & {*log_file.read_header(run / PROGRESS)}
    biased = [
        row.get(x, math.nan)
        for row in log_file.read_rows(run / PROGRESS, [x, *counts])
        if _is_biased(row, settings.get("n_envs", 0))
    ]
    is_kept = ~np.isin(xs, biased)
    return xs[is_kept], ys[is_kept]


def _is_biased(row: Mapping[str, float], n_envs: int) -> bool:
    if "even_episodes" in row:
        return row["even_episodes"] == 0
    return row.get("episodes", math.inf) < n_envs  # older logs count only the episodes of all envs together


def _runs_in(paths: Iterable[Path]) -> list[Path]:
    runs = []
    for path in paths:
        folders = (
            [path]
            if (path / PROGRESS).is_file()
            else sorted(log.parent for log in path.glob(f"*/{PROGRESS}"))
        )
        if not folders:
            raise UsageError(f"{path} is no run folder with a {PROGRESS}, and holds none.")
        runs += [run.resolve() for run in folders]
    if not runs:
        raise UsageError("Name at least one run folder.")
    return list(dict.fromkeys(runs))


def _settings_of(run: Path, y: str) -> tuple[dict[str, object], str]:
    """Returns the settings that distinguish experiments in a curve of `y`, and the run's seeds as text."""
    settings = flat_settings(recorded_settings(run))
    if "init" in settings:
        settings["init"] = "yes"  # each seed may start from a different checkpoint
    if "python_only" in settings or not settings:
        # The config cannot tell two scripts apart, so use the folder's name without its trailing seed.
        settings["name"] = run.name.rstrip("0123456789-_") or run.parent.name
    seeds = repr([settings.get(key) for key in _SEEDS])
    incidental = _INCIDENTAL - _OF_EVALUATIONS if y.startswith("eval_") else _INCIDENTAL
    return {key: value for key, value in settings.items() if key not in incidental}, seeds


def labels_for(experiments: Sequence[Settings]) -> list[str]:
    """Labels each experiment by its distinguishing settings. If none differ, by its env (or "")."""
    shared = [key for key in _differing_keys(experiments) if not _is_algorithm_specific(key)]
    if "env" in shared or "mode" in shared:  # the keys dropped below follow from the env and the mode
        shared = [key for key in shared if key not in ("workers", "inference", "python_only")]
    labels = []
    for settings in experiments:
        # An algorithm's defaults depend on the env too.
        peers = [other for other in experiments if _n_distinct([settings, other], ["algorithm", "env"]) == 1]
        keys = shared + [key for key in _differing_keys(peers) if _is_algorithm_specific(key)]
        bare = [key for key in _BARE if key in keys]
        rest = [key for key in keys if key not in bare]
        needed = _distinguishing_keys(peers, bare, rest) if len(rest) > _MAX_SETTINGS else rest
        words = [_format_setting(key, settings[key], experiments) for key in bare + needed if key in settings]
        words += [f"+{len(rest) - len(needed)} more"] if needed != rest else []
        labels.append(", ".join(filter(None, words)) or settings.get("env", ""))
    return labels


def _is_algorithm_specific(key: str) -> bool:
    """Whether the setting, or its default, is specific to each algorithm."""
    return key.startswith(("agent", "algo.", "algo_")) or key in ("n_envs", "horizon")


def _differing_keys(experiments: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in experiments for key in settings)
    return [key for key in keys if _n_distinct(experiments, [key]) > 1]


def _n_distinct(experiments: Sequence[Settings], keys: list[str]) -> int:
    return len({repr([settings.get(key) for key in keys]) for settings in experiments})


def _distinguishing_keys(experiments: Sequence[Settings], base_keys: list[str], keys: list[str]) -> list[str]:
    """Greedily picks enough of `keys` to tell the experiments apart, together with `base_keys`."""
    chosen: list[str] = []
    while _n_distinct(experiments, base_keys + chosen) < _n_distinct(experiments, base_keys + keys):
        chosen.append(max(keys, key=lambda key: _n_distinct(experiments, [*base_keys, *chosen, key])))
    return chosen


def _format_setting(key: str, value: Any, experiments: Sequence[Settings]) -> str:
    others = [settings[key] for settings in experiments if isinstance(settings.get(key), type(value))]
    if isinstance(value, Path):
        value = value.relative_to(os.path.commonpath([other.parent for other in others]))
    elif isinstance(value, float) and len({f"{other:.3g}" for other in others}) == len(set(others)):
        value = f"{value:.3g}"
    elif key == "env_args":
        return ", ".join(arg for arg in value if not all(arg in other for other in others))
    return str(value) if key in _BARE else f"{key}={value}"
