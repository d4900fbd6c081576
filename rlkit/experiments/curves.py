"""Learning curves from run folders: one for each experiment, over its seeds."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlkit import checks
from rlkit.buffers import Array
from rlkit.errors import UsageError, warn
from rlkit.experiments.labels import labels_for
from rlkit.runners import log_file
from rlkit.runners.config import RunnerSettings
from rlkit.runners.config_tables import flat_settings
from rlkit.runners.run_folder import PROGRESS, recorded_settings
from rlkit.runners.stopping import LIMITS

_SEEDS = ("seed", "agent.seed", "algo.seed")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {*_SEEDS, *LIMITS, "algo.planned_steps", "timeout", *checks.field_names(RunnerSettings)} - {
    "stages"
}
_POINTS = 500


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
