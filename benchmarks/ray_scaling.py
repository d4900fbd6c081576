"""`RaySampler` beside `CpuSampler`, and what a batch costs the learner. Run it on an idle machine, as:

python -m tests.offline python benchmarks/ray_scaling.py
"""

import os
import statistics
import time
from functools import partial
from pathlib import Path

from rlkit import PPO, ActorCriticAgent, CpuSampler, RaySampler
from rlkit.buffers import leaves
from timing import SETTLING_BATCHES
from works import PASSES, WORKS, Burn, make_env


def seconds_a_batch(sampler, agent) -> float:
    started = time.perf_counter()
    for _ in range(3):
        next(agent.parameters()).data += 1e-6  # a new version, as after an update
        sampler.collect(agent)
    return (time.perf_counter() - started) / 3


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.absolute())  # for the actors
    with CpuSampler(Burn, workers=2, seed=0) as local, RaySampler(Burn, workers=2, seed=0) as remote:
        agent = ActorCriticAgent(local.spec, seed=0)
        PPO(agent, compile=True)  # so that acting is captured, in the first round, which does not count
        _, *times = [[seconds_a_batch(sampler, agent) for sampler in (local, remote)] for _ in range(6)]
    shares = sorted(ours / rays for ours, rays in times)
    print(f"At 1 ms a step, Ray over cpu: {shares[2]:.0%} ({shares[0]:.0%} to {shares[-1]:.0%})\n")

    print(
        "| Work | Batch, kB | Weights, kB | Sampling, ms | Transport, ms | Learning, ms |\n"
        "|---|---|---|---|---|---|"
    )
    for label, env, batches in (
        ("CartPole", partial(make_env, WORKS["cartpole"]), 40),
        ("CartPole at 1 ms a step", Burn, 10),
        ("Pong", partial(make_env, WORKS["pong"]), 5),
    ):
        with RaySampler(env, workers=1, seed=0) as sampler:
            algo, rows = PPO(agent := ActorCriticAgent(sampler.spec, seed=0), compile=True, **PASSES), []
            for _ in range(SETTLING_BATCHES + batches):
                started = time.perf_counter()
                batch = sampler.collect(agent)
                collected = time.perf_counter()
                algo.update(batch)
                sampling = batch.seconds["env"] + batch.seconds["inference"]
                rows.append((sampling, collected - started - sampling, time.perf_counter() - collected))
            sizes = [
                sum(x.nbytes for x in leaves(tree))
                for tree in (sampler._buffers[0], sampler._stored_weights[0])
            ]
        times = [statistics.median(each) for each in zip(*rows[SETTLING_BATCHES:], strict=True)]
        cells = [size / 1e3 for size in sizes] + [1e3 * seconds for seconds in times]
        print(f"| {label} |", " | ".join(f"{cell:,.0f}" for cell in cells), "|")


if __name__ == "__main__":
    main()
