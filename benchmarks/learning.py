"""Trains each task over its seeds, evaluates on unseen episodes, and prints a table and draws the curves.

Runs that `--out` holds already are kept, so it can be stopped and started again.
"""

import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import rlkit
from rlkit.config.tables import resolve
from rlkit.experiments.plots import curves
from rlkit.runners.assembly import train_config
from rlkit.system.resources import usable_cores
from suite import FIRST_EPISODE, SEEDS

EPISODES = 100


class Task(NamedTuple):
    settings: dict
    reference: str = ""
    """RL Baselines3 Zoo's published result, in part on earlier versions of the env."""
    seeds: tuple[int, ...] = SEEDS
    """Others, if one of the usual ones has been looked at in tuning."""


RECALL = {"env": "rlkit_envs:Recall-v0", "steps": 40_000}
TASKS = {
    "ppo-cartpole": Task({"preset": "cartpole"}, "500"),
    "ppo-acrobot": Task({"preset": "acrobot"}, "-73.5"),
    "ppo-pendulum": Task({"preset": "pendulum"}, "-172"),
    "ppo-lunar-lander": Task({"preset": "lunar-lander"}, "242"),
    "ppo-half-cheetah": Task({"preset": "half-cheetah"}, "5,819"),
    "ppo-car-racing": Task({"preset": "car-racing"}, "154", (103, 104, 105)),
    "ppo-recall": Task({"preset": "recall"}),
    "ppo-recall-no-memory": Task(RECALL),
    "ppo-acrobot-defaults": Task({"env": "Acrobot-v1", "steps": 300_000}),
    "ppo-taxi-lstm": Task({"env": "Taxi-v4", "steps": 500_000, "agent": {"recurrent": "lstm"}}),
    "a2c-cartpole": Task({"env": "CartPole-v1", "steps": 100_000}),
    "dqn-cartpole": Task({"preset": "cartpole"}, "500"),
    "dqn-taxi": Task({"env": "Taxi-v4", "steps": 200_000}),
    "dqn-lunar-lander": Task({"preset": "lunar-lander"}, "154"),
    "r2d1-recall": Task(RECALL),
    "dqn-recall": Task(RECALL),
    "sac-pendulum": Task({"env": "Pendulum-v1", "steps": 20_000}, "-157"),
    "td3-pendulum": Task({"env": "Pendulum-v1", "steps": 20_000}, "-152"),
    "ddpg-pendulum": Task({"env": "Pendulum-v1", "steps": 20_000}, "-152"),
}


def config_of(name: str, seed: int = 0):
    return resolve(TASKS[name].settings, {"algorithm": name.split("-")[0], "seed": seed})


def result_of(name: str, seed: int, out: Path) -> dict:
    torch.set_num_threads(1)
    folder, (algorithm, config) = out / f"{name}-{seed}", config_of(name, seed)
    if not (folder / "summary.json").exists():
        train_config(algorithm, config, folder, resume=folder.exists(), quiet=True)
    if not (saved := folder / "result.json").exists():
        illegal = []

        def check(_, step):
            illegal.append(step["mask"] is not None and not step["mask"][step["action"]])

        policy = rlkit.load_policy(folder)
        played = rlkit.evaluate(
            policy, config.env, EPISODES, seed=FIRST_EPISODE, preprocess=config.preprocess, on_step=check
        )
        figures = {key: statistics.fmean(played.metric(key)) for key in config.info_keys}
        saved.write_text(json.dumps({"return": played.return_mean, "illegal": sum(illegal), "info": figures}))
    return json.loads(saved.read_text()) | json.loads((folder / "summary.json").read_text())


def draw(names: list[str], out: Path) -> None:
    n_rows = -(-len(names) // 4)
    figure = Figure((12, 2.2 * n_rows), dpi=90, layout="constrained")
    for number, name in enumerate(names, 1):
        (curve,) = curves(out / f"{name}-{seed}" for seed in TASKS[name].seeds)
        axes = figure.add_subplot(n_rows, 4, number)
        axes.plot(curve.x, curve.mean)
        axes.fill_between(curve.x, curve.least, curve.most, alpha=0.25, linewidth=0)
        axes.set_title(name, fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("steps")
    figure.supylabel("mean return of the latest training episodes")
    figure.savefig(out / "learning.png")


def main(tasks: tuple[str, ...] = tuple(TASKS), out: Path = Path("runs/learning"), at_once: int = 0) -> None:
    """`at_once` serial runs share the machine (default: one a core). A run with workers has it alone."""
    jobs = [(name, seed, out) for name in tasks for seed in TASKS[name].seeds]
    results = {job: result_of(*job) for job in jobs if config_of(job[0])[1].mode != "serial"}
    with ProcessPoolExecutor(at_once or usable_cores(), get_context("spawn")) as pool:
        started = {job: pool.submit(result_of, *job) for job in jobs if job not in results}
        results |= {job: future.result() for job, future in started.items()}
    print("| Task | Preset | Steps | Mean | Each seed | Reference |\n|---|---|---|---|---|---|")
    for name in tasks:
        own = [results[job] for job in jobs if job[0] == name]
        assert not any(each["illegal"] for each in own)
        each_seed = ", ".join(f"{each['return']:,.4g}" for each in own)
        for key in own[0]["info"]:
            each_seed += f"; {key} " + ", ".join(f"{each['info'][key]:.0%}" for each in own)
        mean, preset = statistics.fmean(each["return"] for each in own), "preset" in TASKS[name].settings
        cells = name, "yes" * preset, f"{config_of(name)[1].steps:,}", f"**{mean:,.4g}**", each_seed
        print("|", " | ".join(cells), "|", TASKS[name].reference, "|")
    draw(list(tasks), out)


if __name__ == "__main__":
    tyro.cli(main)
