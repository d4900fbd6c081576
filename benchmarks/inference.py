"""Times `Policy.act_batch` beside a loop of `act`, in milliseconds for N observations.

Run: python benchmarks/inference.py [N ...]
"""

import sys
import timeit
from functools import partial

import numpy as np

import rlkit

ENVS = "Taxi-v4", "CartPole-v1", "rlkit_envs:SearchAndClear-v0"
# A longer loop is timed over this many observations, and scaled up.
LONGEST_LOOP = 1000


def plain(field):
    return dict(field.items()) if isinstance(field, rlkit.Tree) else field


def act_on_each(policy, singles):
    return [policy.act(observation, mask) for observation, mask in singles]


def best_milliseconds(function):
    return 1000 * min(timeit.repeat(function, number=1, repeat=5))


def main(sizes):
    print(f"{'env':30}{'N':>9}{'act_batch':>12}{'loop of act':>14}")
    for env in ENVS:
        with rlkit.SerialSampler(env, n_envs=4, horizon=64, seed=0) as sampler:
            agent = rlkit.ActorCriticAgent(sampler.spec, seed=0)
            batch, policy = sampler.collect(agent), rlkit.Policy(agent)
            for n in sizes:
                steps = np.argwhere(batch.valid)[np.arange(n) % batch.steps]
                observations = batch.observation[*steps.T]
                masks = None if batch.mask is None else batch.mask[*steps.T]
                singles = [
                    (plain(observations[i]), None if masks is None else masks[i])
                    for i in range(min(n, LONGEST_LOOP))
                ]
                batched = best_milliseconds(partial(policy.act_batch, plain(observations), masks))
                looped = best_milliseconds(partial(act_on_each, policy, singles)) * n / len(singles)
                print(f"{env:30}{n:>9,}{batched:>12.2f}{looped:>14.2f}")


if __name__ == "__main__":
    main([int(n) for n in sys.argv[1:]] or [1, 1000, 100_000])
