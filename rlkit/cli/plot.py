"""`rlkit plot`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from rlkit.cli import flags
from rlkit.experiments.plots import plot_runs


@dataclass(frozen=True)
class PlotFlags:
    """Draw learning curves. Runs that differ only in their seeds make one curve with a band."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders, or folders that hold runs."""
    out: Path = Path("curves.png")
    """A PNG or SVG file."""
    x: Literal["steps", "seconds"] = "steps"
    """The horizontal axis."""
    y: str = "return_mean"
    """A column of progress.csv."""


def main(args: Sequence[str]) -> None:
    given = flags.parse(PlotFlags, args, "rlkit plot")
    plot_runs(given.runs, given.out, given.x, given.y)
    print(f"Wrote {given.out}")
