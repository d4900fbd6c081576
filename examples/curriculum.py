"""A curriculum: learn to remember over a short corridor first, and lengthen it with each success."""

import sys

import rlkit

TASK, LENGTH = "rlkit_envs:Recall-v0", 16


def main() -> None:
    sampler = rlkit.SerialSampler(TASK, n_envs=16, horizon=64, env_args={"length": LENGTH}, seed=0)
    agent = rlkit.ActorCriticAgent(sampler.spec, recurrent="lstm", seed=0)
    # Each stage overrides env_args. After the last, the run has the sampler's own.
    stages = [{"env_args": {"length": length}, "success_rate": 0.95} for length in (1, 3, 8)]
    # With evaluations, the target is met by the weights that are kept, not by those before the last update.
    algo = rlkit.PPO(agent, lr=2e-3)
    runner = rlkit.Runner(sampler, agent, algo, stages=stages, eval_every_steps=16_384, eval_episodes=100)
    runner.train(steps=150_000, target_return=0.98)

    mean = rlkit.evaluate(agent, TASK, env_args={"length": LENGTH}).return_mean
    print(f"The right door in {mean:.0%} of the episodes, where chance is 33%.")
    if mean < 0.9:
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
