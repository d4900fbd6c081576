"""Learning curves from run folders."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlkit import checks
from rlkit.buffers import Array
from rlkit.errors import UsageError, warn
from rlkit.runners.config import RunnerSettings
from rlkit.runners.config_tables import flat_settings, read_table
from rlkit.runners.run_folder import CONFIG, PROGRESS
from rlkit.runners.stopping import LIMITS
from rlkit.system import files

_SEEDS = ("seed", "agent.seed", "algo.seed")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {*_SEEDS, *LIMITS, "timeout", *checks.field_names(RunnerSettings)} - {"stages"}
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
            settings["name"] = str(run)  # the same seed twice is no repeat, so something else differs
        seeds.add((key := repr(sorted(settings.items())), seed))
        groups.setdefault(key, (settings, []))[1].append(run)
    every = [settings for settings, _ in groups.values()]
    keys = dict.fromkeys(key for settings in every for key in settings)
    telling = [key for key in keys if any(settings.get(key) != every[0].get(key) for settings in every)]
    if "env" in telling or "mode" in telling:  # these follow from those
        telling = [key for key in telling if key not in ("workers", "inference", "python_only")]
    found = []
    for settings, runs in groups.values():
        series = [series_of(run, x, y) for run in runs]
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
        label = ", ".join(f"{key}={settings[key]}" for key in telling if key in settings)
        label = label or settings.get("env", runs[0].name)
        label += f" ({len(runs)} seeds)" if len(runs) > 1 else ""
        found.append(Curve(label, grid, values.mean(0), values.min(0), values.max(0)))
    return found


def plot_runs(paths: Iterable[Path], out: Path, x: str = "steps", y: str = "return_mean") -> None:
    figure = checks.extra("matplotlib.figure", "matplotlib").Figure((7, 4), dpi=130, layout="constrained")
    found, out, axes = curves(paths, x, y), files.output_path(out, ".png", ".svg"), figure.subplots()
    lines = []
    for curve in found:
        lines += axes.plot(curve.x, curve.mean, marker="." if len(curve.x) < 30 else None)
        axes.fill_between(
            curve.x, curve.least, curve.most, color=lines[-1].get_color(), alpha=0.2, linewidth=0
        )
    # Between two dollar signs, matplotlib would read a user's text as maths.
    axes.legend(lines, [curve.label.replace("$", r"\$") for curve in found], frameon=False)
    axes.set(xlabel=x, ylabel=y.replace("_", " ").replace("$", r"\$"))
    axes.xaxis.set_major_formatter(checks.extra("matplotlib.ticker", "matplotlib").EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(image := io.BytesIO(), format=out.suffix[1:].lower())
    files.replace_file(out, image.getvalue())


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
    settings = flat_settings(read_table(run / CONFIG))
    if "init" in settings:
        settings["init"] = "yes"  # each seed may have a first stage of its own
    if "python_only" in settings:
        # The config cannot tell two programs apart, so the folder's name must, less the seed at its end.
        settings["name"] = run.name.rstrip("0123456789-_") or run.parent.name
    seeds = repr([settings.get(key) for key in _SEEDS])
    return {key: value for key, value in settings.items() if key not in _INCIDENTAL}, seeds


def series_of(run: Path, x: str, y: str) -> Sequence[Array]:
    try:
        text = (run / PROGRESS).read_text(encoding="utf-8-sig")
        reader = csv.DictReader(text.splitlines())
        checks.known(f"column of {run / PROGRESS}", (x, y), reader.fieldnames or ())
        # A run that is still going may have half a last row, which lacks the last column.
        points = [(float(row[x]), float(row[y])) for row in reader if row[y] and None not in row.values()]
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"Cannot read {run / PROGRESS}: {error}") from None
    if not points:
        raise UsageError(f"{run} has no value of {y} yet.")
    return tuple(np.array(sorted(points)).T)
