"""A runner of your own: evaluate as you go, and stop as soon as CartPole is solved."""

import sys

from rlkit import PPO, ActorCriticAgent, CsvLogger, RunFolder, SerialSampler, Tracker, evaluate

SOLVED = 475


def main() -> None:
    with SerialSampler("CartPole-v1", n_envs=8, horizon=128, seed=0) as sampler:
        agent = ActorCriticAgent(sampler.spec, seed=0)
        algo = PPO(agent)
        # These three parts of the stock runner are optional.
        folder = RunFolder(sampler, agent, algo)
        log = CsvLogger(folder.progress_csv)
        tracker = Tracker()

        score = 0.0
        while score < SOLVED and sampler.steps < 200_000:
            batch = sampler.collect(agent)
            stats = algo.update(batch)
            row = tracker.add(batch) | stats
            if tracker.iterations % 10 == 0:
                score = row["eval_return"] = evaluate(agent, "CartPole-v1", episodes=10).return_mean
                print(f"{sampler.steps:>7,} steps: {score:.0f} in evaluation")
            log.log(row)

        print(f"Saved {folder.save_checkpoint()}")
    if score < SOLVED:
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
