"""Trains rlkit's and Stable-Baselines3's default settings on the suite, and prints how they compare.

Each run has a fresh process with one thread, and is timed by that process's CPU time, with any compiling.
Runs that `--out` holds already are kept, so it can be stopped and started again.
"""

import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gymnasium
import numpy as np
import torch
import tyro

import rlkit
from rlkit.runners.assembly import assembled
from rlkit.runners.config_tables import resolve
from rlkit.system.resources import usable_cores
from suite import SEEDS, STEPS, TASKS, Run, Task, score

LIBRARIES = "rlkit", "peer"
# A curve has so many points, and each is of the episodes that ended in the last WINDOW of the run's steps.
POINTS, WINDOW = 100, 0.05


def train_rlkit(task: Task, seed: int) -> Run:
    steps, episodes, started = STEPS[task.algorithm], [], time.process_time()
    settings = {"algorithm": task.algorithm, "env": task.env, "steps": steps, "seed": seed}
    settings["agent"] = {"threads": 1}
    with tempfile.TemporaryDirectory() as folder, assembled(*resolve(settings), folder, quiet=True) as runner:
        update = runner.algo.update

        def noting_episodes(batch):
            now, before = time.process_time() - started, runner.algo.steps
            for episode in batch.episodes:
                episodes.append(
                    (before + int(batch.valid[: episode.row + 1].sum()), now, episode.total_reward)
                )
            return update(batch)

        runner.algo.update = noting_episodes
        runner.train(steps)
        seconds, policy = time.process_time() - started, rlkit.load_policy(folder)
    env = gymnasium.make(task.env)

    def act(observation, info):
        has_method = env.has_wrapper_attr("action_masks")
        mask = env.get_wrapper_attr("action_masks")() if has_method else info.get("action_mask")
        return policy.act(observation, mask)

    return Run(score(env, act), episodes, seconds)


def train(library: str, task: Task, seed: int, path: Path) -> None:
    torch.set_num_threads(1)
    if library == "peer":
        import suite_peer
    path.write_text(json.dumps((train_rlkit if library == "rlkit" else suite_peer.train)(task, seed)))


def curve(runs: list[Run], steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The seeds' mean seconds and mean return in training, at each point."""
    ends, seconds, returns = np.linspace(0, steps, POINTS + 1)[1:], [], []
    for run in runs:
        at, clock, paid = np.array(run.episodes).T
        seconds.append(np.interp(ends, [0, *at, steps], [0, *clock, run.seconds]))
        # Where no episode has ended in the window, the latest one stands.
        last = at.searchsorted(ends, "right")
        first = np.minimum(at.searchsorted(ends - WINDOW * steps, "right"), last - 1)
        returns.append([paid[a:b].mean() if b else -np.inf for a, b in zip(first, last, strict=True)])
    return np.mean(seconds, 0), np.mean(returns, 0)


def reaching(task: Task, runs: dict[str, list[Run]]) -> dict[str, tuple[float, float]]:
    """For each library: the steps and seconds until its curve first has the value that the peer's ends on."""
    steps = STEPS[task.algorithm]
    curves = {library: curve(own, steps) for library, own in runs.items()}
    target, found = curves["peer"][1][-1], {}
    for library, (seconds, returns) in curves.items():
        point = np.flatnonzero(returns >= target)[:1]
        found[library] = (
            ((point[0] + 1) * steps / POINTS, seconds[point[0]]) if len(point) else (np.inf, np.inf)
        )
    return found


def summary(results: dict[Task, dict[str, list[Run]]]) -> tuple[float, float, float]:
    """The share of tasks with a score at or above the peer's, and the median ratios of steps and of time."""
    wins = [
        np.mean([r.score for r in own["rlkit"]]) >= np.mean([r.score for r in own["peer"]])
        for own in results.values()
    ]
    reached = [reaching(task, own) for task, own in results.items()]
    return np.mean(wins), *np.median([np.divide(each["rlkit"], each["peer"]) for each in reached], 0)


def print_summary(title: str, results: dict[Task, dict[str, list[Run]]]) -> None:
    """With 90% intervals, from drawing each task's seeds again."""
    generator = np.random.default_rng(0)

    def redrawn(runs: list[Run]) -> list[Run]:
        return [runs[i] for i in generator.integers(len(runs), size=len(runs))]

    draws = [
        summary({task: {name: redrawn(runs) for name, runs in own.items()} for task, own in results.items()})
        for _ in range(200)
    ]
    ends = np.quantile(draws, [0.05, 0.95], axis=0, method="nearest")
    cells = (
        f"**{x:.2f}** ({low:.2f} to {high:.2f})" for x, low, high in zip(summary(results), *ends, strict=True)
    )
    print(f"| {title} | {len(results)} |", " | ".join(cells), "|")


def print_task(task: Task, runs: dict[str, list[Run]]) -> None:
    cells, reached = [task.name, "yes" * task.is_tuned_on], reaching(task, runs)
    for library in LIBRARIES:
        scores = [run.score for run in runs[library]]
        cells.append(f"**{np.mean(scores):,.4g}** ({min(scores):,.4g} to {max(scores):,.4g})")
    for index, form in enumerate(("{:,.0f}", "{:.1f}")):
        pair = (reached[library][index] for library in LIBRARIES)
        cells.append(" / ".join(form.format(x) if x < np.inf else "never" for x in pair))
    cells.append(" / ".join(f"{np.mean([run.seconds for run in runs[name]]):.0f}" for name in LIBRARIES))
    print("|", " | ".join(cells), "|")


def main(
    tasks: tuple[str, ...] = tuple(task.name for task in TASKS),
    out: Path = Path("runs/defaults"),
    at_once: int = 0,
) -> None:
    """`at_once` runs share the machine (default: one a core)."""
    out.mkdir(parents=True, exist_ok=True)
    chosen = [task for task in TASKS if task.name in tasks]
    paths = {
        (library, task, seed): out / f"{library}-{task.name}-{seed}.json"
        for task in chosen
        for library in LIBRARIES
        for seed in SEEDS
    }
    with ProcessPoolExecutor(at_once or usable_cores(), get_context("spawn"), max_tasks_per_child=1) as pool:
        for future in [pool.submit(train, *job, path) for job, path in paths.items() if not path.exists()]:
            future.result()
    runs = {job: Run(*json.loads(path.read_text())) for job, path in paths.items()}
    results = {
        task: {name: [runs[name, task, seed] for seed in SEEDS] for name in LIBRARIES} for task in chosen
    }

    print("| Task | Tuned on | rlkit | SB3 | Steps to reach | Seconds to reach | Seconds in all |")
    print("|---" * 7 + "|")
    for task, own in results.items():
        print_task(task, own)
    print("\n| PPO | Tasks | Share at or above SB3 | Median ratio of steps | Median ratio of time |")
    print("|---" * 5 + "|")
    for title, wanted in (("tuned on", [True]), ("held out", [False]), ("all", [True, False])):
        if some := {t: own for t, own in results.items() if t.algorithm == "ppo" and t.is_tuned_on in wanted}:
            print_summary(title, some)


if __name__ == "__main__":
    tyro.cli(main)
