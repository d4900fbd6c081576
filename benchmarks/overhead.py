"""What the stock runner's default logging and checkpoints cost. Run it on an idle machine.

The gap between two whole runs is lost in their noise, so this times one run from inside: all that is
not `collect` or `update` is overhead. It runs long enough for one timed checkpoint and the final one.
"""

import tempfile
import time

from rlkit import PPO, ActorCriticAgent, Runner, SerialSampler
from timing import SETTLING_BATCHES
from works import PASSES


def main(seconds: float = 65) -> None:
    sampler = SerialSampler("CartPole-v1", seed=0)
    agent = ActorCriticAgent(sampler.spec, seed=0)
    algo, working = PPO(agent, compile=True, **PASSES), []
    for _ in range(SETTLING_BATCHES):  # building the graphs would count as work, and hide some overhead
        algo.update(sampler.collect(agent))

    def timed(function):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = function(*args, **kwargs)
            working.append(time.perf_counter() - started)
            return result

        return call

    sampler.collect, algo.update = timed(sampler.collect), timed(algo.update)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        Runner(sampler, agent, algo, folder).train(max_seconds=seconds)
        total = time.perf_counter() - started
    print(f"Logging and checkpoints took {1 - sum(working) / total:.2%} of the run.")


if __name__ == "__main__":
    main()
