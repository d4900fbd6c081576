"""`rlkit plot`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from rlkit.cli import flags
from rlkit.errors import UsageError
from rlkit.experiments.plots import CURVES, is_our_plot, plot
from rlkit.settings import Flag, Settings


@dataclass(frozen=True)
class PlotFlags(Settings):
    """Draw learning curves. Runs that differ only in their seeds make one curve with a band."""

    runs: Annotated[tuple[Path, ...], Flag.POSITIONAL]
    """Run folders, or folders that hold runs."""
    out: Path | None = None
    """A PNG or SVG file. Default: curves.png, unless rlkit did not draw the one that is there."""
    x: Literal["steps", "seconds"] = "steps"
    """The horizontal axis."""
    y: str = "return_mean"
    """A column of progress.csv."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(PlotFlags, args, "plot")
    out = settings.out or Path(CURVES)
    if not settings.out and os.path.lexists(out) and not is_our_plot(out):
        raise UsageError(
            f"There is a {out} that rlkit did not draw. Name another file with --out, or that to replace it."
        )
    plot(settings.runs, settings.x, settings.y, out)
    print(f"Wrote {out}")
