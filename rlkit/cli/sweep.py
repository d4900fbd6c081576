"""`rlkit sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tyro
from rich.console import Console
from rich.table import Column, Table

from rlkit.cli import flags
from rlkit.errors import RlkitError
from rlkit.experiments.sweep import sweep, table
from rlkit.experiments.sweep_plan import SweepPlan


@dataclass(frozen=True)
class SweepFlags:
    """Run a grid or a search of settings, over seeds. Run it again to go on after a stop."""

    file: tyro.conf.Positional[Path]
    """A TOML file: a run's config, and a table [sweep]."""
    out: Path | None = None
    """The folder for the runs and the results. Default: runs/ and the file's name."""


def main(args: Sequence[str]) -> None:
    given = flags.parse(SweepFlags, args, "rlkit sweep")
    plan, out = SweepPlan.read(given.file), given.out or Path("runs", given.file.stem)
    console = Console(markup=False, highlight=False, emoji=False)
    outcomes = sweep(plan, out, partial(console.out, highlight=False))
    headers, *lines = table(outcomes)
    shown = Table(*(Column(header.replace("_", " "), overflow="fold") for header in headers), box=None)
    for line in lines:
        shown.add_row(*map(str, line))
    console.print(shown)
    console.out(f"The table and the curves are in {out}")
    if plan.search:  # where a trial that fails or is pruned is an answer too
        if not outcomes[0].returns:
            raise RlkitError("No trial finished. Each run's output.txt says why.")
        return
    if failed := sum(outcome.unfinished for outcome in outcomes):
        raise RlkitError(f"{failed} runs failed. The same command tries them again.")
