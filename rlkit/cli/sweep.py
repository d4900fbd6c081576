"""`rlkit sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rlkit.checkpoints import store
from rlkit.cli import flags
from rlkit.cli.tables import print_table
from rlkit.errors import RlkitError
from rlkit.experiments.plots import CURVES
from rlkit.experiments.sweep import sweep, table
from rlkit.experiments.sweep_plan import SweepPlan
from rlkit.settings import Flag, Settings


@dataclass(frozen=True)
class SweepFlags(Settings):
    """Run a grid or a search of settings, over seeds. Run it again to go on after a stop."""

    file: Annotated[Path, Flag.POSITIONAL]
    """A TOML file: a run's config, and a table [sweep]."""
    out: Path | None = None
    """The folder for the runs and the results. Default: runs/ and the file's name."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(SweepFlags, args, "sweep")
    out = (settings.out or Path("runs", settings.file.stem)).expanduser()
    plan = SweepPlan.read(settings.file, any(map(store.listed, out.glob(f"*/{store.FOLDER}"))))
    # Print each line in a single write, because several threads report at once.
    outcomes = sweep(plan, out, lambda line: print(f"{line}\n", end="", flush=True))
    print_table(table(outcomes))
    print(f"The table{' and the curves are' if (out / CURVES).exists() else ' is'} in {out}")
    if plan.search:  # in a search, failed and pruned trials are expected
        if not outcomes[0].returns:
            raise RlkitError("No trial finished. Each run's output.txt says why.")
        return
    if failed := sum(outcome.unfinished for outcome in outcomes):
        raise RlkitError(f"{failed} of the runs failed. The same command tries those again.")
