import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from rlkit import PPO, ActorCriticAgent, CpuSampler, EnvError, Runner, Tracker
from rlkit.errors import RlkitWarning
from tests.toys import Counter, failing


@pytest.mark.parametrize(
    ("fault", "told"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda result: result[0].fill(np.nan), "NaN")],
)
def test_a_failed_env_is_made_anew_and_only_its_broken_episode_is_dropped(make_sampler, fault, told):
    sampler = make_sampler(failing(1, 5, fault), 2, 9, restarts=1)
    batch = sampler.collect(ActorCriticAgent(sampler.spec))
    assert batch.valid.T.tolist() == [[1] * 9, [1, 1, 1, 0, 0, 1, 1, 1, 1]]
    assert batch.observation[5:7, 1].tolist() == [[1, 0], [1, 1]]
    assert {(episode.total_reward, episode.length) for episode in batch.episodes} == {(6, 3)}
    assert len(batch.failures) == 1
    assert "env 1" in batch.failures[0]
    assert told in batch.failures[0]


def test_an_episode_that_ended_before_reset_failed_is_kept(make_sampler):
    class BadReset(Counter):
        def reset(self, **options):
            assert not self.episode
            return super().reset(**options)

    sampler = make_sampler(BadReset, 1, 7, restarts=9)
    batch = sampler.collect(ActorCriticAgent(sampler.spec))
    assert (batch.steps, len(batch.episodes), len(batch.failures)) == (7, 2, 2)


def train_through(sampler):
    agent = ActorCriticAgent(sampler.spec)
    with pytest.warns(RlkitWarning, match="Restarted after this: env 1"):
        summary = Runner(sampler, agent, PPO(agent), "run").train(iterations=4)
    assert (summary["restarts"], summary["iteration"], summary["stop_reason"]) == (1, 4, "iterations")


def test_a_stuck_env_is_restarted_and_counted(make_sampler):
    train_through(make_sampler(failing(1, 10, lambda _: time.sleep(999)), restarts=1, timeout=0.7))


def test_a_dead_worker_is_restarted_and_counted(parallel):
    with parallel(failing(1, 10, lambda _: os._exit(1)), 4, 8, seed=0, restarts=1) as sampler:
        train_through(sampler)


def test_restarts_are_bounded(make_sampler):
    sampler = make_sampler(lambda: Counter(change=lambda env, _: env.total == 6 and 1 / 0), 2, 4, restarts=3)
    agent = ActorCriticAgent(sampler.spec)
    with pytest.warns(RlkitWarning), pytest.raises(EnvError, match=r"ZeroDivisionError.*after 3 restarts"):
        Runner(sampler, agent, PPO(agent), "run").train(iterations=99)
    assert json.loads(Path("run/summary.json").read_text())["restarts"] == 2


def test_even_episodes_start_anew_when_all_workers_do():
    with CpuSampler(failing(1, 10, lambda _: os._exit(1)), 2, 7, workers=1, seed=0, restarts=1) as sampler:
        agent, tracker = ActorCriticAgent(sampler.spec), Tracker()
        assert [tracker.add(sampler.collect(agent))["even_episodes"] for _ in range(3)] == [4, 4, 8]
