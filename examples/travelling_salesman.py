"""Learn short tours of 20 cities, and use the same weights on 50. It takes about a minute.

The env is envs/rlkit_envs/travelling_salesman.py. The preset travelling-salesman trains for longer.
"""

import sys

from rlkit import PPO, ActorCriticAgent, Linear, Runner, SerialSampler, compare

ENV, STEPS = "rlkit_envs:TravellingSalesman-v0", 300_000


def nearest_neighbour(observation, mask, env):
    distances = env.unwrapped.distances[env.unwrapped.city]
    return min(mask.nonzero()[0], key=distances.__getitem__)


def main() -> None:
    with SerialSampler(ENV, n_envs=64, horizon=32, env_args={"n_cities": 20}, seed=0) as sampler:
        # Every city is scored with the same weights, after it has attended to the others.
        agent = ActorCriticAgent(
            sampler.spec, candidates="observation", attention=1, embedding_size=32, seed=0
        )
        algo = PPO(agent, lr=Linear(2e-3, 0, STEPS), epochs=2, minibatch_size=256, gamma=1.0, gae_lambda=0.9)
        Runner(sampler, agent, algo).train(steps=STEPS)

    for n_cities in (20, 50):
        result = compare(
            {"policy": agent, "nearest": nearest_neighbour}, ENV, env_args={"n_cities": n_cities}
        )
        ours, nearest = (-stats["return_mean"] for stats in result["policies"].values())
        print(f"{n_cities} cities: tours of {ours:.2f}, against {nearest:.2f} for the nearest neighbour")
        if ours > nearest:
            sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
