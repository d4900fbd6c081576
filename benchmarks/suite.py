"""The tasks on which default settings are judged, and what is recorded of a run."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import gymnasium

# No default was chosen with these seeds.
SEEDS = 100, 101, 102
EPISODES, FIRST_EPISODE = 50, 10**6
STEPS = {"ppo": 200_000, "dqn": 100_000, "sac": 15_000}


class Task(NamedTuple):
    algorithm: str
    env: str
    is_tuned_on: bool

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env.rpartition(':')[2]}"


def _tasks(algorithm: str, tuned_on: str, held_out: str) -> list[Task]:
    return [Task(algorithm, env, env in tuned_on.split()) for env in f"{tuned_on} {held_out}".split()]


TASKS = [
    *_tasks(
        "ppo",
        "Pendulum-v1 LunarLander-v3 LunarLanderContinuous-v3 Hopper-v5 HalfCheetah-v5 "
        "minigrid:MiniGrid-DoorKey-5x5-v0 CartPole-v1 Taxi-v4",
        "Acrobot-v1 BipedalWalker-v3 Walker2d-v5 Reacher-v5 "
        "minigrid:MiniGrid-LavaGapS6-v0 rlkit_envs:JobShop-v0",
    ),
    *_tasks("dqn", "CartPole-v1 LunarLander-v3 Acrobot-v1", ""),
    *_tasks("sac", "Pendulum-v1 LunarLanderContinuous-v3", "Reacher-v5"),
]


class Run(NamedTuple):
    score: float
    """The last greedy policy's mean return."""
    episodes: list[tuple[int, float]]
    """For each of training: the steps so far at its end, and its return."""


def score(env: gymnasium.Env, act: Callable) -> float:
    """`act` takes an observation and an info. Both libraries play the same episodes."""
    returns = []
    for seed in range(FIRST_EPISODE, FIRST_EPISODE + EPISODES):
        (observation, info), total, is_over = env.reset(seed=seed), 0.0, False
        while not is_over:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total, is_over = total + float(reward), terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)
