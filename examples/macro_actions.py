"""Two levels of control: a masked policy picks jobs that take time, and a controller drives to them.

The task is envs/rlkit_envs/search_and_clear.py, and the aim is the least total time.
"""

import sys

import rlkit
from rlkit_envs.search_and_clear import greedy

TASK = "rlkit_envs:SearchAndClear-v0"


def main() -> None:
    # The high level scores the sites as candidates, and discounts by each job's ticks.
    planner = rlkit.load_policy(rlkit.train("ppo", preset="search-and-clear", seed=0))
    difference = rlkit.compare({"ppo": planner, "greedy": greedy}, TASK, episodes=500)["differences"][0]
    mean, low, high = (difference[key] for key in ("mean", "low", "high"))
    print(f"Ticks saved over the greedy rule: {mean:.1f} (95% interval {low:.1f} to {high:.1f})")

    # So far a script has steered. The low level can be a trained policy just as well.
    driver = rlkit.load_policy(
        rlkit.train("ppo", env="rlkit_envs:Steering-v0", steps=60_000, seed=0, quiet=True)
    )
    for name, env_args in (("scripted", {}), ("trained", {"controller": driver.act})):
        ticks = -rlkit.evaluate(planner, TASK, 50, env_args=env_args).return_mean
        print(f"With the {name} controller: {ticks:.1f} ticks")
    if low <= 0:
        sys.exit("The agent did not beat the greedy rule.")


if __name__ == "__main__":
    main()
