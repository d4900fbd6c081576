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
from typing import Any

import numpy as np

from rlkit import checks
from rlkit.config.run import RunConfig
from rlkit.errors import UsageError, warn
from rlkit.experiments.curves import read_columns
from rlkit.experiments.sweep_plan import SweepPlan

STUDY = "study.db"
TRIAL_NAME = r"trial\d{3,}"
# A trial's first seed reports its training return at each tenth of its steps.
_REPORTS = 10


def optimize(
    plan: SweepPlan, out: Path, run: Callable[..., float | None], pool: Executor
) -> dict[str, dict[str, Any]]:
    """Run trials until the study has `plan.trials`. Gives every trial's settings, by its folders' name."""
    optuna = checks.extra("optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    states = optuna.trial.TrialState
    # The path stays out of the URL, since SQLAlchemy 2.0 and 2.1 read ? and % there differently.
    connect = partial(sqlite3.connect, out.absolute() / STUDY, check_same_thread=False)
    storage = optuna.storages.RDBStorage(f"sqlite:///{STUDY}", {"creator": connect})
    study = optuna.create_study(
        study_name="sweep",
        storage=storage,
        direction="maximize",
        # Trials that are still running count as bad ones, so that those beside them try something else.
        sampler=optuna.samplers.TPESampler(constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2),
        load_if_exists=True,
    )
    spaces = plan.search | {key: _as_in_study(study, key, space) for key, space in plan.ranges.items()}

    def go_on(trial: Any) -> None:
        trial = trial or study.ask()
        variant = {key: _suggest(trial, key, space) for key, space in spaces.items()}
        trial.set_user_attr("variant", variant)
        reported: set[int] = set()

        def watch(folder: Path) -> None:
            config = plan.config(variant, 0)[1]
            with suppress(UsageError, OSError):  # until there is such a figure
                for part, mean in returns_so_far(folder, config).items():
                    if part in reported:
                        continue
                    reported.add(part)
                    trial.report(mean, part)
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
    trial_id = partial(
        storage.get_trial_id_from_study_id_trial_number, storage.get_study_id_from_name("sweep")
    )
    running = study.get_trials(states=[states.RUNNING])
    broken_off = [optuna.Trial(study, trial_id(each.number)) for each in running]
    jobs = [pool.submit(go_on, trial) for trial in broken_off + [None] * (plan.trials - len(study.trials))]
    for job in jobs:
        job.result()
    return {_name(trial): trial.user_attrs["variant"] for trial in study.trials}


def returns_so_far(run: Path, config: RunConfig) -> dict[int, float]:
    """A run's mean return at each tenth of its steps that it has passed, where that is a fair one."""
    if config.stages:  # where the training return is that of whichever stage a trial has reached
        steps, means = read_columns(run, "steps", "eval_return_mean")
    else:
        # Until every env has ended an episode, the mean is of the short ones alone.
        steps, even_episodes, means = read_columns(run, "steps", "even_episodes", "return_mean")
        steps, means = steps[even_episodes > 0], means[even_episodes > 0]
    marks = {part: part * (config.steps or math.inf) / _REPORTS for part in range(1, _REPORTS + 1)}
    return {
        part: float(np.interp(mark, steps, means))
        for part, mark in marks.items()
        if len(steps) and steps[0] <= mark <= steps[-1]
    }


def _as_in_study(study: Any, key: str, space: dict[str, Any]) -> dict[str, Any]:
    """A range keeps the type that its first trial drew it in, since Optuna allows no other."""
    drawn = next((trial.params[key] for trial in study.trials if key in trial.params), None)
    integer = isinstance(space["low"] if drawn is None else drawn, int)
    if integer != space.get("integer", integer):
        kind = "integers" if integer else "floats"
        warn(f"This study began with {kind} for {key}, and goes on so. To start anew, choose another --out.")
    return space | {"integer": integer}


def _name(trial: Any) -> str:
    return f"trial{trial.number:03d}"


def _suggest(trial: Any, key: str, space: Any) -> Any:
    if isinstance(space, list):
        # As JSON, since Optuna stores no lists, and a choice may be one, such as the hidden layers.
        return json.loads(trial.suggest_categorical(key, [json.dumps(choice) for choice in space]))
    suggest = trial.suggest_int if space["integer"] else trial.suggest_float
    return suggest(key, space["low"], space["high"], log=space.get("log", False))
