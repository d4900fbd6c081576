"""Start PPO from a plain Python heuristic: record it, fit an agent to it, and go on from those weights."""

import tempfile

import rlkit
from rlkit_envs.search_and_clear import greedy

TASK = "rlkit_envs:SearchAndClear-v0"


def main() -> None:
    demonstrations = rlkit.record(greedy, TASK, episodes=150)
    agent = rlkit.ActorCriticAgent(demonstrations.spec, candidates="sites", activation="relu", seed=0)
    with tempfile.TemporaryDirectory() as folder:
        rlkit.clone(agent, demonstrations, f"{folder}/clone", gamma=0.999)
        run = rlkit.train("ppo", preset="search-and-clear", init=f"{folder}/clone", steps=50_000, seed=0)
    result = rlkit.compare({"greedy": greedy, "clone": agent, "then PPO": rlkit.load_policy(run)}, TASK, 200)
    for name, figures in result["policies"].items():
        print(f"{name}: {-figures['return_mean']:.1f} ticks")


if __name__ == "__main__":
    main()
