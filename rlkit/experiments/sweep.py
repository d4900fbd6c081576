"""Runs a sweep's grid or search, and writes its table and plot."""

import json
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rlkit import checks
from rlkit.errors import UsageError, warn
from rlkit.experiments import search
from rlkit.experiments.plots import CURVES, plot_runs
from rlkit.experiments.sweep_folder import COLUMNS, TABLE, check_nothing_is_in_the_way, claimed
from rlkit.experiments.sweep_plan import SweepPlan, Variant, folder_name, label
from rlkit.experiments.sweep_runs import RESULT, RunFailed, RunPool
from rlkit.output import tolerant_output
from rlkit.runners import log_file
from rlkit.system import files, signals

_MAX_CURVES = 8


class Outcome(NamedTuple):
    variant: str
    folder: str
    """The name of the runs' folders, without the seed suffix."""
    runs: list[Path]
    """The folders of the runs that finished."""
    returns: list[float]
    unfinished: int


@tolerant_output()
@signals.handled(signals.interrupt)  # so that the runs can save before a signal ends this process
def sweep(plan: SweepPlan, out: Path, say: Callable[[str], object] = print) -> list[Outcome]:
    """Finish the runs that `out` lacks, and write results.csv and curves.png. The best outcome is first."""
    for module in ("matplotlib", "optuna") if plan.search else ("matplotlib",):
        checks.extra(module, "matplotlib optuna")
    run_pool = RunPool(plan.cores_per_run)

    def run(name: str, variant: Variant, seed: int, watch: Callable[[Path], object] = bool) -> float | None:
        folder = out / f"{name}-seed{seed}"
        try:
            mean = run_pool.run(*plan.config(variant, seed), folder, plan.episodes, lambda: watch(folder))
        except (RunFailed, UsageError) as failure:
            say(f"{label(variant)}, seed {seed}: failed ({failure})")
            return None
        say(f"{label(variant)}, seed {seed}: {mean:.2f}")
        return mean

    with claimed(out, plan):
        with ThreadPoolExecutor(run_pool.count) as executor:
            try:
                if plan.search:
                    variants = search.optimize(plan, out, run, executor)
                else:
                    variants = {folder_name(variant): variant for variant in plan.variants()}
                    jobs = [
                        executor.submit(run, name, variants[name], seed)
                        for seed in plan.seeds
                        for name in variants
                    ]
                    for job in jobs:
                        job.result()
            finally:
                with signals.held():
                    run_pool.is_stopping.set()
                    executor.shutdown(cancel_futures=True)
        return _report(plan, out, variants)


def _report(plan: SweepPlan, out: Path, variants: dict[str, Variant]) -> list[Outcome]:
    outcomes = []
    for name, variant in variants.items():
        runs = [run for seed in plan.seeds if ((run := out / f"{name}-seed{seed}") / RESULT).exists()]
        returns = [json.loads((run / RESULT).read_bytes())["return_mean"] for run in runs]
        outcomes.append(Outcome(label(variant), name, runs, returns, len(plan.seeds) - len(runs)))
    # Rank variants with missing seeds last, because their finished seeds may have been lucky.
    outcomes.sort(
        key=lambda outcome: (outcome.unfinished > 0, -statistics.fmean(outcome.returns or [-math.inf]))
    )
    check_nothing_is_in_the_way(out, plan)  # check again, because hours may have passed
    files.replace_file(out / TABLE, log_file.csv_bytes(table(outcomes, log_file.as_csv_text)))
    if runs := [run for outcome in outcomes[:_MAX_CURVES] for run in outcome.runs]:
        try:
            plot_runs(runs, out / CURVES)
        except UsageError as error:
            warn(f"There are no curves: {error}")
    return outcomes


def table(outcomes: list[Outcome], as_text: Callable[[str], str] = str) -> list[list[object]]:
    lines: list[list[object]] = [list(COLUMNS)]
    for variant, folder, _, returns, unfinished in outcomes:
        stats = [f"{f(returns):.5g}" if returns else "" for f in (statistics.fmean, min, max)]
        lines.append([as_text(variant), *stats, len(returns), unfinished, as_text(f"{folder}-seed*")])
    return lines
