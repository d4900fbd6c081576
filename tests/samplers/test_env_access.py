"""`call`, `get_attr` and `set_attr`, and envs that save their own state."""

import os
import signal
import threading
from collections import deque
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from rlkit import (
    PPO,
    ActorCriticAgent,
    AsyncSampler,
    CpuSampler,
    DeviceSampler,
    EnvError,
    Runner,
    SerialSampler,
    UsageError,
)
from rlkit.errors import RlkitWarning
from rlkit_envs.tensor_cart_pole import TensorCartPoleEnv
from tests.samplers.tensor_toys import Corridor, Simulator
from tests.toys import Jobs, parts, weights

JOB, STEP, LEVEL = range(3)


def wrapped():
    return gymnasium.wrappers.TimeLimit(Jobs(), 99)


def agent_for(sampler):
    return ActorCriticAgent(sampler.spec, seed=0, device=getattr(sampler, "device", "cpu"))


def test_every_mode_reaches_each_env_in_order_and_episodes_go_on(make_sampler):
    sampler = make_sampler(wrapped, 5, 3)
    agent, seen = agent_for(sampler), []
    for i in range(4):
        batch = sampler.collect(agent)
        seen.append(batch.observation[:-1].copy())
        if i == 0:
            sampler.set_attr("level", [1, 2, 3, 4, 5])
            assert sampler.call("raise_level", by=10) == sampler.get_attr("level") == (11, 12, 13, 14, 15)
    steps, levels = np.concatenate(seen)[..., STEP], np.concatenate(seen)[..., LEVEL]
    assert steps.T.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 0]] * 5
    unchanged = 7 if sampler.mode == "async" else 4
    assert levels[:, 0].tolist() == [1] * unchanged + [11] * (12 - unchanged)


@pytest.mark.parametrize("make_sampler", ["serial", "async"], indirect=True)
def test_a_mistake_names_its_cause_and_leaves_the_sampler_open(make_sampler):
    sampler = make_sampler(wrapped, 2, 3)
    agent = agent_for(sampler)
    sampler.collect(agent)
    for mistake, error, words in [
        (lambda: sampler.set_attr("levle", 2), UsageError, "env 0 .* Did you mean 'level'"),
        (lambda: sampler.get_attr("zzzzzz"), UsageError, "constructor"),
        (lambda: sampler.set_attr("level", [1, 2, 3]), UsageError, "each of the 2 envs"),
        (lambda: sampler.call("level", 2), UsageError, "Use set_attr"),
        (lambda: sampler.call("reset"), UsageError, "break its episodes"),
        (lambda: sampler.call("raise_level", "x"), EnvError, "env 0 .* failed in raise_level: TypeError"),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    if sampler.workers:
        with pytest.raises(UsageError, match="cannot be sent"):
            sampler.set_attr("level", threading.Lock())
    assert sampler.collect(agent).observation[0, :, STEP].tolist() == [3, 3]
    assert sampler.state_dict()["attributes"]["data"] == []


def test_each_env_gets_its_own_copy_of_data():
    sampler, value = SerialSampler(Jobs, 2), {"a": [1]}
    sampler.set_attr("crash_at", value)
    value["a"].append(2)
    first, second = sampler.get_attr("crash_at")
    assert first == second == {"a": [1]}
    assert first is not second


VECTOR_ENVS = {
    "sync": lambda num_envs: SyncVectorEnv([wrapped] * num_envs),
    "async": lambda num_envs: AsyncVectorEnv([wrapped] * num_envs, context="forkserver"),
    "dummy": lambda num_envs: DummyVecEnv([wrapped] * num_envs),
    "subproc": lambda num_envs: SubprocVecEnv([wrapped] * num_envs),
    "one at a time": lambda: DummyVecEnv([wrapped]),
}


@pytest.mark.filterwarnings("ignore:The state_dict of envs inside")
@pytest.mark.parametrize("name", VECTOR_ENVS)
def test_the_envs_inside_a_vector_env(name):
    with SerialSampler(VECTOR_ENVS[name], 2, 3, seed=0) as sampler:
        agent = agent_for(sampler)
        sampler.collect(agent)
        sampler.set_attr("level", (2, 3))
        assert sampler.call("raise_level", 3) == sampler.get_attr("level") == (5, 6)
        with pytest.raises(UsageError, match="levle"):
            sampler.set_attr("levle", 1)
        batch = sampler.collect(agent)
        assert batch.mask[0].tolist() == [[True, True, False], [False, True, True]]
        assert batch.observation[1, :, LEVEL].tolist() == [5, 6]


def test_the_attributes_of_a_vector_env_itself():
    with SerialSampler("CartPole-v1", 3, vectorized=True) as sampler:
        sampler.set_attr("gravity", 5.0)
        sampler.set_attr("steps", [7, 8, 9])
        assert (sampler.get_attr("gravity"), sampler.get_attr("steps")) == ((5.0,) * 3, (7, 8, 9))
        with pytest.raises(UsageError, match="share one gravity"):
            sampler.set_attr("gravity", [1, 2, 3])


class Paid(Corridor):
    def __init__(self, num_envs=1, device="cpu"):
        super().__init__(num_envs, device)
        self.wage, self.bonus, self.notes = torch.zeros(num_envs, device=device), 0.0, 0

    def transition(self, *args):
        state, observation, reward, *rest = super().transition(*args)
        return state, observation, 0 * reward + self.wage + self.bonus, *rest

    def episode_steps(self):
        return self.state["steps"]

    def state_dict(self):
        return {"notes": self.notes}

    def load_state_dict(self, state):
        self.notes = state["notes"] + 100


@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
@pytest.mark.parametrize("overlap", [False, True])
def test_a_captured_step_follows_what_is_set(overlap):
    sampler = DeviceSampler(Paid, 2, 1, seed=0, overlap=overlap)
    agent = agent_for(sampler)
    PPO(agent, compile=True)
    sampler.collect(agent)
    sampler.set_attr("wage", [1, 2])
    sampler.set_attr("bonus", 0.5)
    assert sampler.call("episode_steps") == (1 + overlap,) * 2
    rewards = [sampler.collect(agent).reward[0].tolist() for _ in range(2)]
    assert rewards == [[0, 0] if overlap else [1.5, 2.5], [1.5, 2.5]]
    resumed = DeviceSampler(Paid, 2, 1, seed=0, overlap=overlap)
    resumed.load_state_dict(sampler.state_dict())
    assert [resumed.get_attr(name) for name in ("wage", "bonus", "notes")] == [(1, 2), (0.5, 0.5), (100, 100)]


def test_a_whole_number_attribute_of_a_simulator_does_not_round_a_fraction():
    sampler = DeviceSampler(Simulator, 2, 4)
    sampler.set_attr("lengths", 3)
    assert [episode.length for episode in sampler.collect(agent_for(sampler)).episodes] == [3, 3]
    sampler.set_attr("lengths", 2.5)
    assert sampler.get_attr("lengths") == (2.5, 2.5)


def test_an_env_that_is_made_again_gets_the_values_before_its_first_reset():
    crashes = iter([None, 2, None, None, None])
    sampler, agent, _ = parts(lambda length=5: Jobs(1, length, next(crashes)), 2, 4, restarts=1)
    sampler.set_attr("level", [7, 8])
    assert sampler.collect(agent).failures
    assert sampler.get_attr("first_level") == (1, 8)
    sampler.override_env_args({"length": 3})
    assert sampler.get_attr("first_level") == (7, 8)


@pytest.mark.parametrize("kind", [CpuSampler, partial(AsyncSampler, inference="workers")])
def test_a_worker_that_is_started_again_gets_the_values(kind):
    with kind(Jobs, 2, 4, seed=0, workers=1, restarts=1) as sampler:
        agent = agent_for(sampler)
        sampler.collect(agent)
        sampler.set_attr("level", [7, 8])
        os.kill(sampler.call("process")[0], signal.SIGKILL)
        assert sampler.get_attr("first_level") == (7, 8)
        assert len(sampler.collect(agent).failures) == 1


def steer(runner, batch, row):
    runner.sampler.set_attr("level", [row["iteration"] + i for i in range(runner.sampler.n_envs)])


def train(sampler, folder, iterations, **options):
    agent = agent_for(sampler)
    Runner(sampler, agent, PPO(agent), folder, quiet=True, **options).train(iterations=iterations)
    return weights(agent)


@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
@pytest.mark.parametrize("make_sampler", ["serial", "cpu"], indirect=True)
def test_a_resume_is_exact_with_the_envs_own_state_and_changes_inside_episodes(make_sampler):
    env, breaks = partial(Jobs, length=7), (1, 4, 5, 8)
    whole = train(make_sampler(env, 2, 3), "whole", breaks[-1], callbacks=[steer])
    for iterations in breaks:
        sampler = make_sampler(env, 2, 3)
        resumed = train(sampler, "broken", iterations, callbacks=[steer], resume=iterations > breaks[0])
    assert torch.equal(whole, resumed)
    assert sampler.get_attr("job") == (4, 4)


@pytest.mark.filterwarnings("ignore:.*could not be replayed")
@pytest.mark.parametrize(
    ("make", "job"),
    [
        (partial(AsyncSampler, Jobs, workers=1, inference="workers"), 4),  # which is a batch ahead
        (partial(SerialSampler, VECTOR_ENVS["sync"]), 3),
    ],
)
def test_envs_that_start_new_episodes_still_go_on_from_their_own_state(make, job):
    with make(2, 4, seed=0) as sampler:
        train(sampler, "run", 2, callbacks=[steer])
    with make(2, 4, seed=0) as sampler:
        train(sampler, "run", 2, resume=True)
        assert (sampler.get_attr("job"), sampler.get_attr("level")) == ((job, job), (2, 3))


def test_what_no_checkpoint_can_hold_is_named_and_the_weights_are_saved():
    class Queue(Jobs):
        def state_dict(self):
            return {"queue": deque()}

    with pytest.warns(RlkitWarning, match=r"Queue.state_dict\(\) is not saved"):
        sampler = SerialSampler(Queue, 2, 4, seed=0)
    sampler.set_attr("crash_at", object())
    trained = train(sampler, "run", 1)
    with pytest.warns(RlkitWarning, match=r"\['crash_at'\] are Python objects"):
        assert torch.equal(trained, train(SerialSampler(Jobs, 2, 4, seed=0), "run", 1, resume=True))


def test_a_pure_envs_method_may_replace_its_state_and_results_are_copies():
    class Shifted(TensorCartPoleEnv):
        def shift(self):
            self.state = torch.full_like(self.state[0], 0.01), *self.state[1:]

    sampler = DeviceSampler(Shifted, 3, 1, seed=0)
    sampler.call("shift")
    batch = sampler.collect(agent_for(sampler))
    assert batch.observation[1, :, 0].tolist() == pytest.approx([0.0102] * 3)  # 0.01 + 0.02 s at 0.01 m/s

    Shifted.goal = torch.ones(3)
    before = sampler.get_attr("goal")
    sampler.set_attr("goal", 5.0)
    assert (before, sampler.get_attr("goal")) == ((1, 1, 1), (5, 5, 5))
