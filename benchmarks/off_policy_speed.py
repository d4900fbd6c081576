"""DQN's and SAC's steps a second beside Stable-Baselines3's. Run it on an idle machine.

Both have the same networks, minibatch, replay ratio and steps between updates, on one env. Every
measurement has a fresh process, and the peer gets the faster of one thread and all.
"""

import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import torch
import tyro

import rlkit
from rlkit.system.resources import usable_cores

WARM_UP = 1_024


class Work(NamedTuple):
    algorithm: str
    env: str
    hidden: list[int]
    minibatch: int
    horizon: int
    updates: int
    """Gradient steps after each `horizon` steps."""
    steps: int
    threads: int | None = None
    """rlkit's."""


WORKS = {
    "DQN, CartPole, 64 x 64": Work("DQN", "CartPole-v1", [64, 64], 32, 16, 4, 12_000),
    "DQN, CartPole, 256 x 256": Work("DQN", "CartPole-v1", [256, 256], 64, 256, 128, 4_096),
    "SAC, Pendulum, 256 x 256": Work("SAC", "Pendulum-v1", [256, 256], 256, 16, 16, 640),
    "the same with threads=2": Work("SAC", "Pendulum-v1", [256, 256], 256, 16, 16, 640, threads=2),
}


def ours(work: Work) -> float:
    kind, sampler = getattr(rlkit, work.algorithm), rlkit.SerialSampler(work.env, 1, work.horizon, seed=0)
    agent = kind.Agent(sampler.spec, hidden=work.hidden, threads=work.threads, seed=0)
    ratio, own = work.minibatch * work.updates / work.horizon, {"double": False} if kind is rlkit.DQN else {}
    algo = kind(agent, minibatch_size=work.minibatch, replay_ratio=ratio, learning_starts=768, **own)
    with tempfile.TemporaryDirectory() as folder:
        runner = rlkit.Runner(sampler, agent, algo, folder, quiet=True)
        warm, done = runner.train(WARM_UP), runner.train(WARM_UP + work.steps)
    steps = done["steps"] - warm["steps"]
    assert abs(done["updates"] - warm["updates"] - steps * work.updates / work.horizon) <= 1
    return steps / (done["seconds"] - warm["seconds"])


def peer(work: Work, threads: int) -> float:
    import stable_baselines3

    torch.set_num_threads(threads)
    settings = {"batch_size": work.minibatch, "train_freq": work.horizon, "gradient_steps": work.updates}
    model = getattr(stable_baselines3, work.algorithm)(
        "MlpPolicy",
        work.env,
        learning_starts=768,
        policy_kwargs={"net_arch": work.hidden},
        seed=0,
        device="cpu",
        **settings,
    )
    model.learn(WARM_UP)
    started = time.perf_counter()
    model.learn(work.steps, reset_num_timesteps=False)
    return work.steps / (time.perf_counter() - started)


def fresh(function, *arguments) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(algorithms: tuple[str, ...] = ("DQN", "SAC"), rounds: int = 7) -> None:
    print("| Work | Stable-Baselines3 | rlkit | Ratio (range) |\n|---|---|---|---|")
    for name, work in WORKS.items():
        if work.algorithm not in algorithms:
            continue
        threads = max({1, usable_cores()}, key=lambda count: max(fresh(peer, work, count) for _ in range(2)))
        rates = [(fresh(peer, work, threads), fresh(ours, work)) for _ in range(rounds)]
        ratios, (theirs, own) = [b / a for a, b in rates], map(statistics.median, zip(*rates, strict=True))
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(
            f"| {name} | {theirs:,.0f} | {own:,.0f} | **{statistics.median(ratios):.2f}** ({spread}) |",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
