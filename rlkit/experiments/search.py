"""A sweep's search: Optuna's TPE with median pruning, in a study that is stored in SQLite."""

import json
import math
import sqlite3
import statistics
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit import checks
from rlkit.config.run import RunConfig
from rlkit.errors import UsageError, warn
from rlkit.experiments.curves import read_columns
from rlkit.experiments.sweep_plan import Range, SweepPlan, Variant

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.trial import FrozenTrial

STUDY = "study.db"
TRIAL_NAME = r"trial\d{3,}"
# A trial's first seed reports its training return at each tenth of its steps.
_REPORTS = 10


def optimize(
    plan: SweepPlan, out: Path, run: Callable[..., float | None], pool: Executor
) -> dict[str, Variant]:
    """Run trials until the study has `plan.trials`. Returns each trial's variant, by trial name."""
    optuna = checks.extra("optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    states = optuna.trial.TrialState
    # Keep the path out of the URL, because SQLAlchemy 2.0 and 2.1 parse ? and % in it differently.
    connect = partial(sqlite3.connect, out.absolute() / STUDY, check_same_thread=False)
    storage = optuna.storages.RDBStorage(f"sqlite:///{STUDY}", {"creator": connect})
    study = optuna.create_study(
        study_name="sweep",
        storage=storage,
        direction="maximize",
        # Running trials count as bad ones, so that parallel trials explore different settings.
        sampler=optuna.samplers.TPESampler(constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2),
        load_if_exists=True,
    )
    spaces = plan.search | {key: _with_study_type(study, key, space) for key, space in plan.ranges.items()}

    def run_trial(trial: "Trial | None") -> None:
        trial = trial or study.ask()
        variant = {key: _suggest(trial, key, space) for key, space in spaces.items()}
        trial.set_user_attr("variant", variant)
        reported: set[int] = set()

        def report_progress(folder: Path) -> None:
            config = plan.config(variant, 0)[1]
            with suppress(UsageError, OSError):  # the log has no return yet
                for tenth, mean in returns_so_far(folder, config).items():
                    if tenth in reported:
                        continue
                    reported.add(tenth)
                    trial.report(mean, tenth)
                    if tenth < _REPORTS and trial.should_prune():
                        raise optuna.TrialPruned

        try:
            name, first_seed = _name(trial), plan.seeds[0]
            means = [
                run(name, variant, seed, report_progress if seed == first_seed else bool)
                for seed in plan.seeds
            ]
        except optuna.TrialPruned:
            study.tell(trial, state=states.PRUNED)
            return
        finished = [mean for mean in means if mean is not None]
        study.tell(trial, *([statistics.fmean(finished)] if finished == means else [None, states.FAIL]))

    # Trials left running by a killed sweep go first, and resume their runs.
    trial_id = partial(
        storage.get_trial_id_from_study_id_trial_number, storage.get_study_id_from_name("sweep")
    )
    running = study.get_trials(states=[states.RUNNING])
    interrupted = [optuna.Trial(study, trial_id(each.number)) for each in running]
    jobs = [
        pool.submit(run_trial, trial) for trial in interrupted + [None] * (plan.trials - len(study.trials))
    ]
    for job in jobs:
        job.result()
    return {_name(trial): trial.user_attrs["variant"] for trial in study.trials}


def returns_so_far(run: Path, config: RunConfig) -> dict[int, float]:
    """Returns a run's mean return at each tenth of its steps so far, where an unbiased mean exists."""
    if config.stages:  # the training return would depend on the stage that a trial has reached
        steps, means = read_columns(run, "steps", "eval_return_mean")
    else:
        # Until every env has finished an episode, the mean covers only short episodes.
        steps, even_episodes, means = read_columns(run, "steps", "even_episodes", "return_mean")
        steps, means = steps[even_episodes > 0], means[even_episodes > 0]
    report_steps = {tenth: tenth * (config.steps or math.inf) / _REPORTS for tenth in range(1, _REPORTS + 1)}
    return {
        tenth: float(np.interp(step, steps, means))
        for tenth, step in report_steps.items()
        if len(steps) and steps[0] <= step <= steps[-1]
    }


def _with_study_type(study: "Study", key: str, space: Range) -> Range:
    """Returns the range with the type (int or float) of its first trial, because Optuna cannot change it."""
    sampled = next((trial.params[key] for trial in study.trials if key in trial.params), None)
    integer = isinstance(space["low"] if sampled is None else sampled, int)
    if integer != space.get("integer", integer):
        kind = "integers" if integer else "floats"
        warn(f"This study began with {kind} for {key}, and goes on so. To start anew, choose another --out.")
    return space | {"integer": integer}


def _name(trial: "Trial | FrozenTrial") -> str:
    return f"trial{trial.number:03d}"


def _suggest(trial: "Trial", key: str, space: Any) -> object:
    if isinstance(space, list):
        # Encode as JSON, because Optuna cannot store a choice that is a list, such as hidden layer sizes.
        return json.loads(trial.suggest_categorical(key, [json.dumps(choice) for choice in space]))
    suggest = trial.suggest_int if space["integer"] else trial.suggest_float
    return suggest(key, space["low"], space["high"], log=space.get("log", False))
