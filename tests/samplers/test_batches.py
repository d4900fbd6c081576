import itertools
import random
import time

import numpy as np
import pytest
import torch

from rlkit import PPO, ActorCriticAgent, AsyncSampler, CpuSampler, GpuSampler, SerialSampler, UsageError
from rlkit.system.resources import usable_cores
from tests.agents.test_actor_critic import Own
from tests.toys import NESTED, Counter, Sampled, UsesGlobals, arrays_of, first_batch, parts, weights


def test_a_termination_is_followed_at_once_by_the_next_episode(make_sampler):
    sampler = make_sampler(lambda: Counter(2), 2, 5)
    batch = sampler.collect(ActorCriticAgent(sampler.spec))
    assert batch.observation[:, 1].tolist() == [[1, 0], [1, 1], [2, 0], [2, 1], [3, 0], [3, 1]]
    assert batch.reward[:, 1].tolist() == [1, 2, 1, 2, 1]
    assert batch.terminated[:, 1].tolist() == [0, 1, 0, 1, 0]
    assert [(e.row, e.env, e.total_reward, e.length) for e in batch.episodes] == [
        (row, env, 3, 2) for row in (1, 3) for env in (0, 1)
    ]
    assert (sampler.steps, batch.lag, batch.mask) == (10, 0, None)


def test_a_truncated_episodes_final_observation_keeps_an_invalid_row(make_sampler):
    sampler = make_sampler(lambda: Counter(2, truncate=True), 2, 5)
    agent = ActorCriticAgent(sampler.spec)
    batch = sampler.collect(agent)
    assert batch.observation[:, 1].tolist() == [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1], [2, 2]]
    assert batch.truncated[:, 1].tolist() == [0, 1, 0, 0, 1]
    assert batch.valid[:, 1].tolist() == [1, 1, 0, 1, 1]
    assert sampler.steps == 8
    batch = sampler.collect(agent)
    assert batch.observation[:2, 1].tolist() == [[2, 2], [3, 0]]
    assert batch.valid[:2, 1].tolist() == [0, 1]


def test_termination_outranks_truncation():
    batch = first_batch(lambda: Counter(1, change=lambda _, result: [*result[:2], True, True, {}]))
    assert batch.terminated.all()
    assert not batch.truncated.any()


def test_short_batches_join_up_to_a_long_one():
    sampler, agent, _ = parts(Sampled, 3, 7)
    short = [[array[:7] for array in arrays_of(sampler.collect(agent))] for _ in range(4)]
    for pieces, whole in zip(zip(*short, strict=True), arrays_of(first_batch(Sampled, 3, 28)), strict=True):
        np.testing.assert_array_equal(np.concatenate(pieces), whole[:28])


@pytest.mark.parametrize("env", ["Taxi-v4", "Pendulum-v1", lambda: Sampled(NESTED)])
def test_any_worker_count_gives_the_serial_trajectories(parallel, env):
    def three_batches(sampler):
        with sampler:
            agent = ActorCriticAgent(sampler.spec, seed=1)
            return [array for _ in range(3) for array in arrays_of(sampler.collect(agent))]

    serial = three_batches(SerialSampler(env, 5, 80, seed=3))
    for workers in (1, 2, 3):
        batches = three_batches(parallel(env, 5, 80, workers=workers, seed=3))
        for ours, theirs in zip(serial, batches, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_neighbouring_seeds_share_no_env():
    starts = [first_batch("CartPole-v1", seed=seed).observation[0, :, 0].tolist() for seed in (0, 1)]
    assert len({*starts[0], *starts[1]}) == 8


@pytest.mark.parametrize("env", ["CartPole-v1", UsesGlobals])
def test_one_seed_gives_the_same_weights_bit_for_bit(make_sampler, env):
    def train(seed):
        np.random.seed(), random.seed(), torch.seed()
        sampler = make_sampler(env, seed=seed)
        algo = PPO(ActorCriticAgent(sampler.spec, seed=0), minibatch_size=8)
        for _ in range(3):
            algo.update(sampler.collect(algo.agent))
        return weights(algo.agent)

    assert torch.equal(train(0), train(0))
    assert not torch.equal(train(0), train(1))


def test_the_callers_global_generators_are_left_alone():
    def draws(between):
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        between()
        return np.random.rand(), random.random(), torch.rand(()).item()

    assert draws(lambda: first_batch(UsesGlobals)) == draws(lambda: None)


def test_each_collect_uses_the_present_weights_and_agent(make_sampler):
    sampler = make_sampler(Counter)
    built_in = ActorCriticAgent(sampler.spec)
    own = ActorCriticAgent(sampler.spec, encoder=torch.nn.Linear(2, 2))
    for agent, action in itertools.product((built_in, own), (0, 1)):
        agent.model.policy.layers[-1].bias.data = 99.0 * torch.eye(2)[action]
        if sampler.mode == "async":
            sampler.collect(agent)
        assert (sampler.collect(agent).action == action).all()


def test_a_users_model_acts_the_same_in_workers(make_sampler):
    sampler = make_sampler(Sampled, 4, 16)
    options = {"model": lambda spec: Own(n_actions=3)}
    batch = sampler.collect(ActorCriticAgent(sampler.spec, seed=0, **options))
    np.testing.assert_array_equal(batch.action, first_batch(Sampled, agent=options).action)


def test_stop_cuts_a_batch_and_the_next_goes_on_from_there(make_sampler):
    sampler = make_sampler(lambda: Counter(10**6, change=lambda *_: time.sleep(0.005)), 2, 2000)
    agent = ActorCriticAgent(sampler.spec)
    assert sampler.collect(agent, stop=lambda: True).steps == 0
    taken = np.zeros(2)
    for _ in range(2):
        deadline = time.monotonic() + 0.3
        batch = sampler.collect(agent, stop=lambda: time.monotonic() > deadline)  # noqa: B023
        np.testing.assert_array_equal(batch.observation[0, :, 1], taken)
        taken += batch.valid.sum(0)
    assert 0 < sampler.steps == taken.sum() < 4000


def test_an_agent_for_another_env_is_refused():
    with pytest.raises(UsageError, match=r"observations are Discrete\(500\), not Box"):
        SerialSampler("Taxi-v4").collect(parts("CartPole-v1")[1])


def test_a_batch_outlives_its_sampler(make_sampler):
    sampler = make_sampler(Counter)
    agent = ActorCriticAgent(sampler.spec)
    batch = sampler.collect(agent)
    sampler.close()
    assert batch.reward[0].tolist() == [1] * 4
    with pytest.raises(UsageError, match="closed"):
        sampler.collect(agent)


def test_worker_counts():
    with GpuSampler(Counter, 64) as served, AsyncSampler(Counter, 64, inference="workers") as overlapped:
        assert served.workers == overlapped.workers == min(64, max(1, usable_cores() - 1))
    with CpuSampler(Counter, 64) as default, CpuSampler(Counter, 1, workers=4) as too_many:
        assert (default.workers, too_many.workers) == (min(64, usable_cores()), 1)


@pytest.mark.parametrize(
    "bad", [{"n_envs": 0}, {"horizon": 1.5}, {"seed": -1}, {"timeout": 0}, {"workers": "2"}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        CpuSampler(Counter, **bad)
