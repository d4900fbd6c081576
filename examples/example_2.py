"""Example 1 on all cores. Only the sampler's line changes."""

import sys

from rlkit import PPO, ActorCriticAgent, CpuSampler, Runner, evaluate

STEPS = 300_000


def main() -> None:
    with CpuSampler("Taxi-v4", n_envs=8, horizon=128, seed=0) as sampler:
        agent = ActorCriticAgent(sampler.spec, seed=0)
        algo = PPO(agent)
        Runner(sampler, agent, algo).train(steps=STEPS)

    result = evaluate(agent, "Taxi-v4", episodes=1_000)
    print(f"Mean return over 1,000 episodes: {result.return_mean:.2f}.")
    if result.return_mean < 7.5:
        sys.exit("The agent did not learn.")


# Each worker imports this file, so the guard is needed.
if __name__ == "__main__":
    main()
