"""SAC on Pendulum. TD3 and DDPG take the same agent."""

import sys

from rlkit import SAC, ActorQAgent, Runner, SerialSampler, evaluate


def main() -> None:
    sampler = SerialSampler("Pendulum-v1", n_envs=2, horizon=16, seed=0)
    agent = ActorQAgent(sampler.spec, hidden=(64, 64), seed=0)
    Runner(sampler, agent, SAC(agent, lr=2e-3)).train(steps=10_000)

    mean = evaluate(agent, "Pendulum-v1", episodes=20).return_mean
    print(f"Mean return: {mean:.1f}")
    if mean < -250:
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
