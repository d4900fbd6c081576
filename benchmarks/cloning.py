"""On the macro-action task: PPO's steps to the greedy rule's score, from scratch and from a clone of it."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import rlkit
from rlkit.config.tables import resolve
from rlkit.runners.assembly import assembled
from rlkit_envs.search_and_clear import greedy

TASK, EPISODES, EVERY = "rlkit_envs:SearchAndClear-v0", 500, 2048


def steps_to(score: float, seed: int, init: str | None) -> float:
    """The first multiple of EVERY, 0 too, at which the greedy policy has this score on the same episodes."""
    table = {"algorithm": "ppo", "preset": "search-and-clear", "seed": seed, "init": init}
    with tempfile.TemporaryDirectory() as folder, assembled(*resolve(table), folder, quiet=True) as runner:
        while rlkit.evaluate(runner.agent, TASK, EPISODES).return_mean < score:
            if runner.sampler.steps > 300_000:
                return float("inf")
            runner.train(runner.sampler.steps + EVERY)
        return runner.sampler.steps


def row(seed: int) -> str:
    torch.set_num_threads(1)
    score = rlkit.evaluate(greedy, TASK, EPISODES).return_mean
    demonstrations = rlkit.record(greedy, TASK, 150, seed=1_000_000 * (seed + 1))
    agent = rlkit.ActorCriticAgent(demonstrations.spec, candidates="sites", activation="relu", seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        rlkit.clone(agent, demonstrations, f"{folder}/clone", gamma=0.999)
        cells = (
            demonstrations.n_steps,
            steps_to(score, seed, f"{folder}/clone"),
            steps_to(score, seed, None),
        )
    return f"| {seed} | " + " | ".join(f"{cell:,}" for cell in cells) + " |"


if __name__ == "__main__":
    print("| Seed | Steps recorded | PPO's steps after cloning | PPO's steps alone |\n|---|---|---|---|")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        print(*pool.map(row, range(3)), sep="\n")
