"""Learn to schedule 6 jobs on 6 machines, and use the same weights for 15 jobs on 15 machines.

The env is envs/rlkit_envs/job_shop.py. It takes about a minute.
"""

import sys

import numpy as np

import rlkit

ENV, REMAINING_WORK = "rlkit_envs:JobShop-v0", 3


def most_work_remaining(observation, mask):
    return np.where(mask, observation[:, REMAINING_WORK], -1).argmax()


def main() -> None:
    # The preset scores every job with the same weights: see rlkit/config/presets/ppo/job-shop.toml.
    policy = rlkit.load_policy(rlkit.train("ppo", preset="job-shop", seed=0))
    for size in (6, 15):
        players = {"policy": policy, "most work remaining": most_work_remaining}
        result = rlkit.compare(players, ENV, env_args={"n_jobs": size, "n_machines": size})
        (gain,) = result["differences"]
        print(
            f"{size} x {size}: the makespan is shorter than the rule's by {gain['mean']:.1f} "
            f"(95% interval {gain['low']:.1f} to {gain['high']:.1f})"
        )
        if gain["low"] <= 0:
            sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
