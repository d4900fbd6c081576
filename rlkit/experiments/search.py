"""A sweep's search: Optuna's TPE with median pruning, in a study that is stored in SQLite."""

import json
import math
import statistics
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from rlkit import checks
from rlkit.errors import UsageError
from rlkit.experiments.plots import series_of
from rlkit.experiments.sweep_plan import SweepPlan

STUDY = "study.db"
# A trial's first seed reports its training return at each tenth of its steps.
_REPORTS = 10


def optimize(
    plan: SweepPlan, out: Path, run: Callable[..., float | None], pool: Executor
) -> dict[str, dict[str, Any]]:
    """Run trials until the study has `plan.trials`. Gives every trial's settings, by its folders' name."""
    optuna = checks.extra("optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    states = optuna.trial.TrialState
    study = optuna.create_study(
        study_name="sweep",
        storage=f"sqlite:///{quote(str(out.absolute() / STUDY))}",
        direction="maximize",
        # Trials that are still running count as bad ones, so that those beside them try something else.
        sampler=optuna.samplers.TPESampler(constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2),
        load_if_exists=True,
    )

    def go_on(trial: Any) -> None:
        trial = trial or study.ask()
        variant = {key: _suggest(trial, key, space) for key, space in plan.search.items()}
        trial.set_user_attr("variant", variant)
        reported: set[int] = set()

        def watch(folder: Path) -> None:
            config = plan.config(variant, 0)[1]
            # With stages, the training return is that of whichever stage a trial has reached.
            total, figure = config.steps or math.inf, "eval_return_mean" if config.stages else "return_mean"
            with suppress(UsageError, OSError):  # until there is such a figure
                steps, means = series_of(folder, "steps", figure)
                for part in sorted(set(range(1, int(_REPORTS * steps[-1] / total) + 1)) - reported):
                    reported.add(part)
                    trial.report(float(np.interp(part * total / _REPORTS, steps, means)), part)
                    if part < _REPORTS and trial.should_prune():
                        raise optuna.TrialPruned

        try:
            name, first = _name(trial), plan.seeds[0]
            means = [run(name, variant, seed, watch if seed == first else bool) for seed in plan.seeds]
        except optuna.TrialPruned:
            study.tell(trial, state=states.PRUNED)
            return
        finished = [mean for mean in means if mean is not None]
        study.tell(trial, *([statistics.fmean(finished)] if finished == means else [None, states.FAIL]))

    # Those of a sweep that was killed come first, and resume their runs.
    broken_off = [optuna.Trial(study, each._trial_id) for each in study.get_trials(states=[states.RUNNING])]
    jobs = [pool.submit(go_on, trial) for trial in broken_off + [None] * (plan.trials - len(study.trials))]
    for job in jobs:
        job.result()
    return {_name(trial): trial.user_attrs["variant"] for trial in study.trials}


def _name(trial: Any) -> str:
    return f"trial{trial.number:03d}"


def _suggest(trial: Any, key: str, space: Any) -> Any:
    if isinstance(space, list):
        # As JSON, since Optuna stores no lists, and a choice may be one, such as the hidden layers.
        return json.loads(trial.suggest_categorical(key, [json.dumps(choice) for choice in space]))
    is_whole = all(isinstance(space[end], int) for end in ("low", "high"))
    return (trial.suggest_int if is_whole else trial.suggest_float)(key, **space)
