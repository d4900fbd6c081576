"""rlkit with its default settings, on a task of the suite."""

import tempfile
import time

import gymnasium

import rlkit
from rlkit.config.tables import resolve
from rlkit.runners.assembly import assembled
from suite import STEPS, Run, Task, score


def config_of(task: Task, seed: int, **more):
    return resolve(
        {"algorithm": task.algorithm, "env": task.env, "steps": STEPS[task.algorithm], "seed": seed}, more
    )


def train(task: Task, seed: int) -> Run:
    config, episodes = config_of(task, seed, agent={"threads": 1}), []  # runs share the machine
    with tempfile.TemporaryDirectory() as folder, assembled(*config, folder, quiet=True) as runner:
        update = runner.algo.update

        def noting_episodes(batch):
            steps = runner.algo.steps + batch.valid.sum(1).cumsum()
            episodes.extend(sorted((int(steps[each.row]), each.total_reward) for each in batch.episodes))
            return update(batch)

        runner.algo.update = noting_episodes
        runner.train(STEPS[task.algorithm])
        policy, env = rlkit.load_policy(folder), gymnasium.make(task.env)

    def act(observation, info):
        has_method = env.has_wrapper_attr("action_masks")
        return policy.act(
            observation, env.get_wrapper_attr("action_masks")() if has_method else info.get("action_mask")
        )

    return Run(score(env, act), episodes)


def seconds_for(task: Task, seed: int, steps: int) -> float:
    """Of a real run's first `steps`, with its compiling, log and checkpoint."""
    with (
        tempfile.TemporaryDirectory() as folder,
        assembled(*config_of(task, seed), folder, quiet=True) as runner,
    ):
        started = time.perf_counter()
        runner.train(steps)
        return time.perf_counter() - started
