"""Many episodes at once give what each gives alone, and envs that cannot be copied are not."""

import gc
import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TimeLimit
from torch import nn

from rlkit import EnvError, Policy, UsageError, compare, evaluate
from rlkit.evaluation import Case
from rlkit.evaluation.players import cheap_batch_size
from tests.toys import NESTED, Counter, Masked, Orders, Sampled, parts


class Drift(gymnasium.Env):
    """Pays its action, and lasts for 100 steps and the seed's last digit. Rounding shows in its return."""

    def __init__(self, action_space=None):
        self.observation_space, self.action_space = Box(-9, 9, (3,)), action_space or Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.t, self.length = seed, 0, (options or {}).get("length", 100 + (seed or 0) % 10)
        self.start = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.start, {}

    def step(self, action):
        self.t += 1
        reward = self.reward(float(np.sum(action)))
        observation = self.start * np.float32(np.cos(self.t + reward))
        return observation, reward, self.t == self.length, False, {"seed": self.seed}

    def reward(self, action):
        return action


def choosing(kind=Drift):
    """With discrete actions, which rounding does not change."""
    return lambda: kind(Discrete(3))


def lively(env, **settings):
    """An agent whose actions depend on all of its inputs."""
    agent, generator = parts(env, agent=settings)[1], torch.Generator().manual_seed(0)
    for parameter in agent.parameters():
        parameter.data.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return agent


def counted(make):
    def factory():
        factory.made.append(make())
        return factory.made[-1]

    factory.made = []
    return factory


def by_hand(agent, env, seed, stochastic):
    policy, (observation, info) = Policy(agent), env.reset(seed=seed)
    policy.reset(seed)
    total, reward, ends = 0.0, None, [False]
    while not any(ends):
        action = policy.act(observation, info.get("action_mask"), reward=reward, stochastic=stochastic)
        observation, reward, *ends, info = env.step(action)
        total += float(reward)
    return total


@pytest.mark.parametrize("n_envs", [None, 1, 5])
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Masked, {}),
        (Orders, {}),
        (choosing(), {"recurrent": "lstm", "previous_action": True, "previous_reward": True}),
    ],
)
def test_each_episode_is_what_a_policy_plays_alone(make, settings, stochastic, n_envs):
    agent, episodes = lively(make, **settings), 9 if settings else 130
    expected = [by_hand(agent, make(), seed, stochastic) for seed in range(3, 3 + episodes)]
    result = evaluate(agent, make, episodes, seed=3, stochastic=stochastic, n_envs=n_envs)
    assert result.returns == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("make", [lambda: Masked("method"), lambda: Masked("rllib"), lambda: Sampled(NESTED)])
def test_masks_and_nested_observations_stay_with_their_episode(make):
    agent = lively(make)
    assert evaluate(agent, make, 20, n_envs=6) == evaluate(agent, make, 20, n_envs=1)


@pytest.mark.parametrize("settings", [{}, {"recurrent": "gru", "hidden": [37]}])
def test_by_default_the_number_of_envs_changes_no_bit(settings):
    agent = lively(Drift, **settings)
    result = evaluate(agent, Drift, 70)
    assert result == evaluate(agent, Drift, 70, on_step=lambda *_: None)
    assert result == evaluate(agent, Drift, 70, workers=2)


def test_by_default_a_cheap_env_is_copied():
    class Slow(nn.Module):
        def forward(self, observation):
            time.sleep(0.001)  # so that copies pay however busy the machine is
            return observation

    evaluate(parts(Drift, agent={"encoder": Slow()})[1], make := counted(Drift), 200)
    assert 3 < len(make.made) <= 64


def test_cases_keep_their_order_and_options_and_envs_are_reused_and_closed():
    class Closing(Drift):
        def close(self):
            self.is_closed = True

    cases, make = [Case(9 - i, {"length": n}) for i, n in enumerate([7, 1, 9, 2, 5])], counted(Closing)
    cuts = []
    result = evaluate(lively(Drift), make, cases, n_envs=3, step_limit=6, on_cut=cuts.append)
    assert (result.lengths, result.metric("seed")) == ([6, 1, 6, 2, 5], [9, 8, 7, 6, 5])
    assert (result.cut, cuts) == ([True, False, True, False, False], [6, 6])
    assert [env.is_closed for env in make.made] == [True] * 3


@pytest.mark.parametrize("n_envs", [None, 4])
@pytest.mark.parametrize(
    ("draw", "first_seed"), [(random.random, 0), (np.random.rand, 7), (lambda: torch.rand(()).item(), 7)]
)
def test_an_env_that_draws_from_a_global_generator_gets_its_own_states(draw, first_seed, n_envs):
    class Draws(Drift):
        def reward(self, action):
            return action + (draw() if (self.seed or 0) >= first_seed and self.t == 50 else 0)

    agent, make = lively(choosing()), counted(choosing(Draws))
    assert evaluate(agent, make, 12, n_envs=n_envs) == evaluate(agent, choosing(Draws), 12, n_envs=1)
    assert len(make.made) == 1 or first_seed or n_envs


class GoesThroughAList(Drift):
    instance = 0

    def reset(self, *, seed=None, options=None):
        self.instance += 1
        return super().reset(seed=self.instance)


class SharesItsGoal(Drift):
    def reset(self, *, seed=None, options=None):
        SharesItsGoal.goal = seed or 0
        return super().reset(seed=seed)

    def reward(self, action):
        return action + self.goal


@pytest.mark.parametrize("kind", [GoesThroughAList, SharesItsGoal])
def test_copies_that_play_differently_are_not_used(kind):
    agent, make = lively(choosing()), counted(choosing(kind))
    assert evaluate(agent, make, 12) == evaluate(agent, choosing(kind), 12, n_envs=1)
    assert len(make.made) <= 3


@pytest.mark.parametrize("licences", [1, 4])
def test_a_simulator_may_refuse_further_instances(licences):
    agent, envs = lively(Drift), [Drift() for _ in range(licences)]
    assert evaluate(agent, lambda: envs.pop(), 12) == evaluate(agent, Drift, 12)


def test_a_factory_may_return_the_same_env():
    agent, env = lively(Drift), Drift()
    assert evaluate(agent, lambda: TimeLimit(env, 999), 12) == evaluate(agent, Drift, 12)
    with pytest.raises(UsageError, match=r"same env twice.*n_envs=1"):
        evaluate(agent, lambda: env, 12, n_envs=2)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda env: time.sleep(1),
        lambda env: setattr(env, "world", np.ones(2**28, np.uint8)),
        lambda env: setattr(env, "log", Path("log").open("w")),  # noqa: SIM115
        lambda env: setattr(env, "render_mode", "human"),
        lambda env: os.chdir(".."),
    ],
    ids=["slow", "large", "file", "window", "folder"],
)
def test_a_costly_simulator_is_made_once(prepare):
    class Simulator(Drift):
        def __init__(self):
            super().__init__()
            prepare(self)

        def close(self):
            if hasattr(self, "log"):
                self.log.close()

    gc.collect()  # or what earlier tests left open could be freed meanwhile
    evaluate(lively(Drift), make := counted(Simulator), 12)
    assert len(make.made) == 1


def test_a_large_network_is_not_padded():
    images = parts(lambda: Sampled(Box(0, 255, (2, 36, 36), np.uint8)))[1]
    assert (cheap_batch_size(parts("Taxi-v4")[1]), cheap_batch_size(images)) == (64, 1)


def test_an_envs_failure_names_its_episode_and_step():
    class Fails(Drift):
        def reward(self, action):
            return 1 / ((self.seed, self.t) != (6, 17))

    with pytest.raises(EnvError, match="step 17 of the episode with seed 6: ZeroDivisionError"):
        evaluate(lively(Drift), Fails, 9, n_envs=4)


@pytest.mark.parametrize("n_envs", [None, 4])
def test_a_networks_failure_names_its_episode_and_step(n_envs):
    class Picky(nn.Module):
        def forward(self, observation):
            assert observation.max() < 5, "too far"
            return observation

    class Strays(Drift):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation + 7 * ((self.seed, self.t) == (6, 16)), *rest

    agent = parts(Drift, agent={"encoder": Picky()})[1]
    with pytest.raises(EnvError, match="step 17 of the episode with seed 6: AssertionError: too far"):
        evaluate(agent, Strays, 9, n_envs=n_envs)


def test_a_stuck_env_among_many_is_named():
    class Hangs(Drift):
        def reward(self, action):
            time.sleep(999 if (self.seed, self.t) == (2, 3) else 0)
            return action

    with pytest.raises(EnvError, match="step 3 of the episode with seed 2: stuck"):
        evaluate(lively(Drift), Hangs, 4, n_envs=4, timeout=0.5)


def test_stop_leaves_the_episodes_before_the_first_unfinished_one():
    cases, make = [Case(0, {"length": n}) for n in (2, 3, 50, 1)], counted(Drift)
    result = evaluate(lively(Drift), make, cases, n_envs=4, stop=lambda: make.made[2].t == 10)
    assert result.lengths == [2, 3]


def test_on_step_sees_whole_episodes_in_order():
    steps = []
    evaluate(parts(Counter)[1], Counter, 3, n_envs=3, on_step=lambda _, step: steps.append(step))
    assert [(step["seed"], step["step"]) for step in steps] == [(s, t) for s in range(3) for t in (1, 2, 3)]


def test_a_comparison_takes_n_envs_for_its_trained_policies():
    policies, make = {"trained": lively(Masked), "random": "random"}, counted(Masked)
    assert compare(policies, make, 6, n_envs=3) == compare(policies, Masked, 6, n_envs=1)
    assert len(make.made) == 3 + 1
    with pytest.raises(UsageError, match="n_envs"):
        compare(policies, Masked, n_envs=0)
