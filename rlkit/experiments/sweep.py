"""A sweep from start to end: its grid or search, its table and its plot."""

import json
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rlkit import checks
from rlkit.errors import UsageError, warn
from rlkit.experiments import search
from rlkit.experiments.plots import CURVES, plot_runs
from rlkit.experiments.sweep_folder import COLUMNS, TABLE, check_nothing_is_in_the_way, claimed
from rlkit.experiments.sweep_plan import SweepPlan, folder_name, label
from rlkit.experiments.sweep_runs import RESULT, RunFailed, RunPool
from rlkit.output import tolerant_output
from rlkit.runners import log_file
from rlkit.system import files, signals

_MAX_CURVES = 8


class Outcome(NamedTuple):
    variant: str
    folder: str
    """Its runs' folders, less the seed."""
    runs: list[Path]
    """Those that finished."""
    returns: list[float]
    unfinished: int


@tolerant_output()
@signals.handled(signals.interrupt)  # or a signal would kill the runs with this process, before they save
def sweep(plan: SweepPlan, out: Path, say: Callable[[str], object] = print) -> list[Outcome]:
    """Run whatever `out` does not hold yet, and write results.csv and curves.png. The best is first."""
    for module in ("matplotlib", "optuna") if plan.search else ("matplotlib",):
        checks.extra(module, "matplotlib optuna")
    shares = RunPool(plan.cores_per_run)

    def run(
        name: str, variant: dict[str, Any], seed: int, watch: Callable[[Path], object] = bool
    ) -> float | None:
        folder = out / f"{name}-seed{seed}"
        try:
            mean = shares.run(*plan.config(variant, seed), folder, plan.episodes, lambda: watch(folder))
        except (RunFailed, UsageError) as failure:
            say(f"{label(variant)}, seed {seed}: failed ({failure})")
            return None
        say(f"{label(variant)}, seed {seed}: {mean:.2f}")
        return mean

    with claimed(out, plan):
        with ThreadPoolExecutor(shares.count) as pool:
            try:
                if plan.search:
                    named = search.optimize(plan, out, run, pool)
                else:
                    named = {folder_name(variant): variant for variant in plan.variants()}
                    jobs = [
                        pool.submit(run, name, named[name], seed) for seed in plan.seeds for name in named
                    ]
                    for job in jobs:
                        job.result()
            finally:
                with signals.held():
                    shares.is_stopping.set()
                    pool.shutdown(cancel_futures=True)
        return _report(plan, out, named)


def _report(plan: SweepPlan, out: Path, named: dict[str, dict[str, Any]]) -> list[Outcome]:
    outcomes = []
    for name, variant in named.items():
        runs = [run for seed in plan.seeds if ((run := out / f"{name}-seed{seed}") / RESULT).exists()]
        returns = [json.loads((run / RESULT).read_bytes())["return_mean"] for run in runs]
        outcomes.append(Outcome(label(variant), name, runs, returns, len(plan.seeds) - len(runs)))
    # One that lacks some seeds may have been lucky in the others.
    outcomes.sort(key=lambda each: (each.unfinished > 0, -statistics.fmean(each.returns or [-math.inf])))
    check_nothing_is_in_the_way(out, plan)  # again, since hours may have passed
    files.replace_file(out / TABLE, log_file.csv_bytes(table(outcomes, log_file.as_csv_text)))
    if runs := [run for outcome in outcomes[:_MAX_CURVES] for run in outcome.runs]:
        try:
            plot_runs(runs, out / CURVES)
        except UsageError as error:
            warn(f"There are no curves: {error}")
    return outcomes


def table(outcomes: list[Outcome], as_text: Callable[[str], str] = str) -> list[list[Any]]:
    lines: list[list[Any]] = [list(COLUMNS)]
    for variant, folder, _, returns, unfinished in outcomes:
        figures = [f"{f(returns):.5g}" if returns else "" for f in (statistics.fmean, min, max)]
        lines.append([as_text(variant), *figures, len(returns), unfinished, as_text(f"{folder}-seed*")])
    return lines
