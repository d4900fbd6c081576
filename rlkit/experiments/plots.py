"""Drawing learning curves."""

import io
import os
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rlkit import checks
from rlkit.errors import UsageError
from rlkit.experiments.curves import curves
from rlkit.system import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

CURVES = "curves.png"
"""The default file name of a plot."""
_WIDTH, _HEIGHT, _DPI = 7, 4, 130
_SOFTWARE = "rlkit, with Matplotlib"
_LINE_LENGTH = 80
# Matplotlib has ten colours, so each group of ten curves gets the next line style.
_DASHES = "-", "--", ":", "-."


@checks.keywords
def plot(
    runs: files.PathLike | Iterable[files.PathLike],
    x: str = "steps",
    y: str = "return_mean",
    out: files.PathLike | None = None,
) -> "Figure":
    """Draw learning curves, and return the matplotlib figure, which a notebook shows as a cell's result.

    Runs that differ only in their seeds make one curve, with a band from their minimum to their maximum.

    Args:
        runs: a run folder, a folder that holds runs, or several of either.
        x: the column of progress.csv for the horizontal axis, such as "steps" or "seconds".
        y: the column to draw.
        out: a PNG or SVG file to write as well.
    """
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    if not isinstance(runs, Iterable):
        raise UsageError(f"runs must be a run folder or a list of them, not {runs!r}")
    paths = [Path(checks.path("Each of runs", run)).expanduser() for run in runs]
    path = None if out is None else Path(checks.path("out", out)).expanduser()
    return plot_runs(paths, path, checks.text("x", x), checks.text("y", y))


def plot_runs(paths: Iterable[Path], out: Path | None, x: str = "steps", y: str = "return_mean") -> "Figure":
    ticker = checks.extra("matplotlib.ticker", "matplotlib")
    from rlkit.experiments.notebook_figure import NotebookFigure

    figure = NotebookFigure((_WIDTH, _HEIGHT), dpi=_DPI, layout="constrained")
    all_curves, axes = curves(paths, x, y), figure.subplots()
    lines = []
    for i, curve in enumerate(all_curves):
        marker, dashes = "." if len(curve.x) < 30 else None, _DASHES[i // 10 % len(_DASHES)]
        lines += axes.plot(curve.x, curve.mean, marker=marker, linestyle=dashes)
        axes.fill_between(
            curve.x, curve.least, curve.most, color=lines[-1].get_color(), alpha=0.2, linewidth=0
        )
    _add_legend(figure, lines, [_as_text(textwrap.fill(curve.label, _LINE_LENGTH)) for curve in all_curves])
    axes.set(xlabel=_as_text(x), ylabel=_as_text(y.replace("_", " ")))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if out:
        _save(figure, files.output_path(out, ".png", ".svg"))
    return figure


def _save(figure: "Figure", out: Path) -> None:
    kind = out.suffix[1:].lower()
    metadata = {"Software" if kind == "png" else "Creator": _SOFTWARE}
    figure.savefig(image := io.BytesIO(), format=kind, metadata=metadata)
    files.replace_file(out, image.getvalue())


def is_our_plot(path: Path) -> bool:
    """Whether `plot_runs` wrote this PNG, in which case it is safe to overwrite."""
    try:
        with checks.extra("PIL.Image", "matplotlib").open(path) as image:
            software, size = str(image.info.get("Software")), tuple(image.size)
    except OSError:
        return False
    # Plots from earlier versions of rlkit lack the marker, but always have this size.
    return software == _SOFTWARE or (software.startswith("Matplotlib") and size == (910, 520))


def _add_legend(figure: "Figure", lines: list["Line2D"], labels: list[str]) -> None:
    """Add a legend below the axes, in as many columns as fit, and enlarge the figure to hold it."""
    for n_columns in range(min(4, len(lines)), 0, -1):
        legend = figure.legend(lines, labels, loc="outside lower center", ncols=n_columns, frameon=False)
        width, height = (pixels / _DPI + 0.2 for pixels in legend.get_window_extent().size)
        if width <= _WIDTH or n_columns == 1:
            break
        legend.remove()
    figure.set_size_inches(max(_WIDTH, width), _HEIGHT + height)


def _as_text(text: str) -> str:
    """Escapes dollar signs, because matplotlib reads the text between two of them as maths."""
    return text.replace("$", r"\$")
