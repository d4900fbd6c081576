import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import rlkit
from rlkit.algos.reward_statistics import ReturnRange


def batch_of(reward, terminated, valid):
    reward, terminated, valid = (np.array(each)[:, None] for each in (reward, terminated, valid))
    return rlkit.Batch(None, None, None, reward, terminated == 1, None, valid == 1, None)


def test_a_run_of_rewards_ends_at_a_termination_and_outlasts_a_batch():
    seen = ReturnRange()
    for batch in (batch_of([-4, -4, 8, 8], [0, 0, 1, 0], [1, 1, 1, 1]), batch_of([99, 8], [0, 0], [0, 1])):
        seen.add(batch, batch.reward, gamma=0.5)
    assert (seen.low, seen.high) == (-4 - 0.5 * 4, 8 + 0.5 * 8)


class Prizes(gymnasium.Env):
    observation_space, action_space = Discrete(1), Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, [-300, 50, 100][action], True, False, {}


def test_categorical_dqn_learns_returns_far_outside_its_first_range():
    sampler = rlkit.SerialSampler(Prizes, 4, 16, seed=0)
    agent = rlkit.QAgent(sampler.spec, categorical=True, hidden=[32], seed=0)
    algo = rlkit.DQN(agent, lr=0.01, learning_starts=64, normalize_rewards=False, replay_size=999)
    rlkit.Runner(sampler, agent, algo, "run", quiet=True).train(steps=2000)
    loaded = rlkit.load_policy("run").agent
    values = loaded.values(loaded([torch.zeros(1).long()])[0])[0]
    assert values.tolist() == pytest.approx([-300, 50, 100], abs=2)
