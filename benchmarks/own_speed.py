"""The speed of what has no peer. Run it on an idle machine.

It uses only public names, so another release's Python can run it for comparison.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

import rlkit
from timing import Clock, in_a_fresh_process, print_header, print_row, rates
from trainers import train_rlkit
from works import PASSES

CAPTURE_HAS_BEGUN, EPISODES = 2**15, 1_000


def candidates(rounds: int, seconds: float) -> list[float]:
    def train(clock: Clock, seed: int) -> None:
        with rlkit.SerialSampler("rlkit_envs:SearchAndClear-v0", 8, 128, seed=seed) as sampler:
            algo = rlkit.PPO(rlkit.ActorCriticAgent(sampler.spec, candidates="sites", seed=seed), **PASSES)
            train_rlkit(clock, sampler, algo, lambda: sampler.steps >= CAPTURE_HAS_BEGUN, quiet=True)

    return rates(train, rounds, seconds)


def evaluation(rounds: int, _: float) -> list[float]:
    """Of a trained policy, newly loaded for each round. The whole call counts, with any compiling."""
    with rlkit.SerialSampler("CartPole-v1", seed=0) as sampler, tempfile.TemporaryDirectory() as folder:
        agent = rlkit.ActorCriticAgent(sampler.spec, seed=0)
        # Too short for capture, whose imports the first round would else get for nothing.
        rlkit.Runner(sampler, agent, rlkit.PPO(agent), folder, quiet=True).train(30_000)
        policies = [rlkit.load_policy(folder) for _ in range(rounds)]
    found = []
    for policy in policies:
        started = time.perf_counter()
        steps = sum(rlkit.evaluate(policy, "CartPole-v1", EPISODES).lengths)
        found.append(steps / (time.perf_counter() - started))
    return found


def example(rounds: int, _: float) -> list[float]:
    script, found = Path(rlkit.__file__).parents[1] / "examples/example_1.py", []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as empty:
            no_cache = os.environ | dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME"), empty)
            started = time.perf_counter()
            subprocess.run([sys.executable, script], cwd=empty, env=no_cache, capture_output=True, check=True)
            found.append(time.perf_counter() - started)
    return found


WORKS = {
    "candidates": (candidates, "PPO with the candidate head, SearchAndClear, steps/s", ",.0f"),
    "evaluate": (evaluation, f"`evaluate`, {EPISODES:,} episodes of CartPole, steps/s", ",.0f"),
    "example": (example, "`examples/example_1.py` with no cache, s", ".1f"),
}


def main(
    works: tuple[tyro.extras.literal_type_from_choices(WORKS), ...] = tuple(WORKS),
    rounds: int = 3,
    seconds: float = 2.0,
) -> None:
    """Print a Markdown table. `seconds` is the length of a round of training."""
    print_header("Work", "Median", "Each round")
    for name in works:
        measure, title, style = WORKS[name]
        found = in_a_fresh_process(measure, rounds, seconds)
        print_row(title, f"**{statistics.median(found):{style}}**", "; ".join(f"{x:{style}}" for x in found))


if __name__ == "__main__":
    tyro.cli(main)
