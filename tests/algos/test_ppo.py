import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlkit import PPO, Linear, NonFiniteError, UsageError, evaluate
from tests.agents.test_actor_critic import Own
from tests.toys import Counter, Masked, Sampled, parts, weights


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (Masked, {}),
        (Masked, {"model": lambda spec: Own(n_actions=5)}),
        ("Pendulum-v1", {}),
        (lambda: Sampled(Box(0, 255, (36, 36), np.uint8)), {}),
    ],
)
def test_the_ratio_is_one_before_the_first_step(env, agent):
    sampler, agent, algo = parts(env, agent=agent, algo={"epochs": 1, "normalize_observations": True})
    agent.train()  # which must not turn dropout on
    for _ in range(3):
        stats = algo.update(sampler.collect(agent))
        assert stats["approx_kl"] == pytest.approx(0, abs=1e-9)
        assert stats["clip_fraction"] == 0


def test_an_update_scores_actions_with_the_normaliser_that_acted():
    sampler, agent, algo = parts(lambda: Counter(50), algo={"epochs": 1, "lr": 0})
    algo.update(sampler.collect(agent))  # until which it acts on zeros
    agent.model.policy.layers[-1].weight.data *= 200
    batch = sampler.collect(agent)
    observation = torch.tensor(batch.observation[:-1]).flatten(0, 1)
    entropy = agent.score([observation], None, torch.tensor(batch.action).flatten())[1].mean().item()
    assert algo.update(batch)["entropy"] == pytest.approx(entropy, rel=1e-4)
    assert agent.inputs[0].mean.tolist() == [1, 15.5]


@pytest.mark.parametrize("truncate", [False, True])
def test_the_value_target_at_an_episodes_end(truncate):
    settings = {"epochs": 1, "gamma": 0.5, "normalize_rewards": False, "normalize_observations": False}
    sampler, agent, algo = parts(lambda: Counter(1, truncate), 1, 1, algo=settings)
    start, final = agent([torch.tensor([[1.0, 0], [1, 1]])])[1].tolist()
    target = 1 + 0.5 * final * truncate
    assert algo.update(sampler.collect(agent))["value_loss"] == pytest.approx((start - target) ** 2, rel=1e-4)


def test_invalid_rows_have_no_weight():
    sampler, agent, algo = parts(Sampled)
    batch, twin = sampler.collect(agent), PPO(copy.deepcopy(agent))
    batch.valid[10:] = False
    algo.update(batch)
    batch.reward[~batch.valid], batch.action[~batch.valid], batch.observation[11:] = 1e6, 1, 1e6
    twin.update(batch)
    assert torch.equal(weights(agent), weights(twin.agent))


def test_a_batch_without_a_valid_row_changes_nothing():
    sampler, agent, algo = parts(Sampled)
    before = weights(agent)
    algo.update(sampler.collect(agent, stop=lambda: True))
    assert torch.equal(weights(agent), before)
    assert algo.updates == 0


def test_frozen_weights_stay():
    sampler, agent, algo = parts(Sampled)
    agent.model.policy.requires_grad_(False)
    policy, value = weights(agent.model.policy), weights(agent.model.value)
    algo.update(sampler.collect(agent))
    assert torch.equal(weights(agent.model.policy), policy)
    assert not torch.equal(weights(agent.model.value), value)


def test_target_kl_ends_an_update_early():
    def updates(**settings):
        sampler, agent, algo = parts(
            Counter, algo={"epochs": 10, "minibatch_size": 30, "lr": 0.02} | settings
        )
        algo.update(sampler.collect(agent))
        return algo.updates

    assert 1 <= updates(target_kl=1e-5) < 4
    assert updates() == updates(target_kl=99) == 10 * 3


def test_schedules_follow_the_steps():
    sampler, agent, algo = parts(Counter, algo={"lr": Linear(1e-3, 0, 128), "normalize_observations": False})
    assert [algo.update(sampler.collect(agent))["lr"] for _ in range(2)] == [1e-3, 5e-4]
    before = weights(agent)
    algo.update(sampler.collect(agent))
    assert torch.equal(weights(agent), before)


@pytest.mark.parametrize("options", [{}, {"model": lambda spec: Own(n_actions=3)}])
def test_an_infinite_loss_is_an_error_that_spares_the_weights(options):
    sampler, agent, algo = parts(
        Sampled, agent=options, algo={"normalize_rewards": False, "normalize_observations": False}
    )
    batch, before = sampler.collect(agent), weights(agent)
    batch.reward[:] = 3e38
    with pytest.raises(NonFiniteError, match=r"value_loss.*after step 0"):
        algo.update(batch)
    assert torch.equal(weights(agent), before)


@pytest.mark.parametrize(("then", "weight"), [(1.0, 0.5), (0.4, 1.25), (0.01, 2)])
def test_a_lagging_batch_is_weighted_by_hand(then, weight):
    settings = {"epochs": 1, "normalize_rewards": False, "normalize_advantages": False}
    sampler, agent, algo = parts(lambda: Counter(1), 1, 1, algo=settings)
    for head in (agent.model.policy, agent.model.value):
        head.layers[-1].weight.data.zero_()  # the action's probability is now 1/2, and its advantage 1
    stats = algo.update(
        dataclasses.replace(sampler.collect(agent), lag=1, log_prob=np.log(np.float32([[then]])))
    )
    assert stats["policy_loss"] == pytest.approx(-weight)
    assert stats["value_loss"] == pytest.approx(min(1, weight) ** 2)


def test_a_lagging_batch_without_its_log_probabilities_is_refused():
    sampler, agent, algo = parts(Counter)
    with pytest.raises(UsageError, match="lag 99"):
        algo.update(dataclasses.replace(sampler.collect(agent), lag=99))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be a finite number from 0 to 1"),
        ({"lr": -1}, "lr must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"gae_lambda": "high"}, "gae_lambda must be"),
        ({"normalize_rewards": "no"}, "true or false"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        parts(Counter, algo=settings)


def test_it_learns_a_box_action_far_from_zero():
    class Aim(Sampled):
        def step(self, action):
            return self.observation_space.sample(), -abs(action[0] - 140), True, False, {}

    def make():
        return Aim(Discrete(1), Box(100, 200, (1,)))

    sampler, agent, algo = parts(make, 8, 32, algo={"lr": 3e-3, "minibatch_size": 32})
    for _ in range(30):
        algo.update(sampler.collect(agent))
    assert evaluate(agent, make, 1).return_mean > -4  # it starts at -10
