"""Trains rlkit's and Stable-Baselines3's default settings on the suite, and prints how they compare.

The learning runs share the machine, and give scores and steps. PPO is then timed with the machine to itself.
Results that `--out` holds already are kept, so it can be stopped and started again.
"""

import importlib
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tyro

from rlkit.system.resources import usable_cores
from suite import SEEDS, STEPS, TASKS, Run, Task

LIBRARIES = "rlkit", "peer"
# A curve has so many points, and each is of the episodes that ended in the last WINDOW of the run's steps.
POINTS, WINDOW = 100, 0.05


def call(path: Path, library: str, function: str, *arguments) -> None:
    result = getattr(importlib.import_module(f"suite_{library}"), function)(*arguments)
    path.write_text(json.dumps(result))


def results_of(calls: dict[Path, tuple], at_once: int) -> dict[Path, object]:
    """Each has a fresh process."""
    with ProcessPoolExecutor(at_once, get_context("spawn"), max_tasks_per_child=1) as pool:
        for future in [pool.submit(call, path, *each) for path, each in calls.items() if not path.exists()]:
            future.result()
    return {path: json.loads(path.read_text()) for path in calls}


def curve(runs: list[Run], ends: np.ndarray) -> np.ndarray:
    """The seeds' mean return in training. Where no episode has ended in the window, the latest one stands."""
    returns = []
    for run in runs:
        at, paid = np.array(run.episodes).T
        last = at.searchsorted(ends, "right")
        first = np.minimum(at.searchsorted(ends - WINDOW * ends[-1], "right"), last - 1)
        returns.append([paid[a:b].mean() if b else -np.inf for a, b in zip(first, last, strict=True)])
    return np.mean(returns, 0)


def steps_to_reach(task: Task, runs: dict[str, list[Run]]) -> dict[str, float]:
    """Until each library's curve first has the value that the peer's ends on."""
    ends = np.linspace(0, STEPS[task.algorithm], POINTS + 1)[1:]
    curves = {library: curve(own, ends) for library, own in runs.items()}
    return {library: min(ends[own >= curves["peer"][-1]], default=np.inf) for library, own in curves.items()}


def print_task(task: Task, runs: dict[str, list[Run]], *reached: dict[str, float]) -> None:
    cells = [task.name, "yes" * task.is_tuned_on]
    for library in LIBRARIES:
        scores = [run.score for run in runs[library]]
        cells.append(f"**{np.mean(scores):,.4g}** ({min(scores):,.4g} to {max(scores):,.4g})")
    for each, form in zip(reached, ("{:,.0f}", "{:.1f}"), strict=True):
        cells.append(" / ".join(form.format(x) if x < np.inf else "never" for x in each.values()))
    print("|", " | ".join(cells), "|")


def print_summary(title: str, rows: np.ndarray) -> None:
    """Of each task's win, ratio of steps and ratio of time. The 90% intervals draw the tasks again."""

    def figures(some: np.ndarray) -> list[float]:
        return [some[:, 0].mean(), *np.median(some[:, 1:], 0)]

    generator = np.random.default_rng(0)
    draws = [figures(generator.choice(rows, len(rows))) for _ in range(2000)]
    ends = np.quantile(draws, [0.05, 0.95], axis=0, method="nearest")
    cells = (
        f"**{x:.2f}** ({low:.2f} to {high:.2f})" for x, low, high in zip(figures(rows), *ends, strict=True)
    )
    print(f"| {title} | {len(rows)} |", " | ".join(cells), "|")


def main(
    tasks: tuple[str, ...] = tuple(task.name for task in TASKS),
    out: Path = Path("runs/defaults"),
    at_once: int = 0,
) -> None:
    """`at_once` learning runs share the machine (default: one a core)."""
    out.mkdir(parents=True, exist_ok=True)
    chosen = [task for task in TASKS if task.name in tasks]

    def path(library: str, task: Task, ending: object) -> Path:
        return out / f"{library}-{task.name}-{ending}.json"

    calls = {
        path(name, t, seed): (name, "train", t, seed) for t in chosen for name in LIBRARIES for seed in SEEDS
    }
    found = results_of(calls, at_once or usable_cores())
    runs = {
        t: {name: [Run(*found[path(name, t, seed)]) for seed in SEEDS] for name in LIBRARIES} for t in chosen
    }
    steps, timed = (
        {t: steps_to_reach(t, runs[t]) for t in chosen},
        [t for t in chosen if t.algorithm == "ppo"],
    )
    calls = {
        path(name, t, "seconds"): (name, "seconds_for", t, SEEDS[0], int(count))
        for t in timed
        for name, count in steps[t].items()
        if count < np.inf
    }
    found = results_of(calls, 1)
    seconds = {t: {name: found.get(path(name, t, "seconds"), np.inf) for name in LIBRARIES} for t in timed}

    print("| Task | Tuned on | rlkit | SB3 | Steps to reach | Seconds to reach |\n" + "|---" * 6 + "|")
    for task in chosen:
        print_task(task, runs[task], steps[task], seconds.get(task, {}))

    def row(task: Task) -> list[float]:
        ours, theirs = (np.mean([run.score for run in runs[task][name]]) for name in LIBRARIES)
        return [ours >= theirs, *(each[task]["rlkit"] / each[task]["peer"] for each in (steps, seconds))]

    print(
        "\n| PPO | Tasks | Share at or above SB3 | Median ratio of steps | Of seconds |\n" + "|---" * 5 + "|"
    )
    for title, wanted in (("tuned on", [True]), ("held out", [False]), ("all", [True, False])):
        if rows := [row(task) for task in timed if task.is_tuned_on in wanted]:
            print_summary(title, np.array(rows))


if __name__ == "__main__":
    tyro.cli(main)
