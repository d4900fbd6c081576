import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from rlkit import ActorCriticAgent, EnvSpec
from rlkit.distributions import Categorical, Gaussian
from tests.toys import VECTOR


def samples(distribution, outputs, mask, repeats=1):
    outputs, mask = outputs.repeat(repeats, 1), None if mask is None else mask.repeat(repeats, 1)
    noise = torch.tensor(distribution.noise(np.random.default_rng(0), len(outputs)), dtype=torch.float32)
    return distribution.sample(outputs, mask, noise).numpy(force=True)


def test_masked_categorical_by_hand():
    # Weights 1, 3 and 4, with the last illegal, leave probabilities 1/4 and 3/4.
    logits, mask = torch.tensor([[1.0, 3.0, 4.0]]).log(), torch.tensor([[True, True, False]])
    log_prob, entropy = Categorical(3).score(logits, mask, torch.tensor([1]))
    assert log_prob.item() == pytest.approx(math.log(0.75))
    assert entropy.item() == pytest.approx(0.5623351)


def test_parts_of_different_sizes_and_starts_by_hand():
    distribution = Categorical([2, 3, 2], start=[0, 10, -1])
    logits = torch.tensor([[1.0, 3.0, 1.0, 1.0, 2.0, 4.0, 1.0]]).log()
    log_prob, _ = distribution.score(logits, None, torch.tensor([[0, 12, 0]]))
    assert log_prob.item() == pytest.approx(math.log(1 / 4 * 2 / 4 * 1 / 5))
    assert distribution.greedy(logits, None).tolist() == [[1, 12, -1]]


def test_samples_follow_the_masked_probabilities():
    distribution, rows = Categorical(4), 20_000
    logits, mask = torch.tensor([[1, 50, 3, 4]]).log(), torch.tensor([[True, False, True, True]])
    actions = samples(distribution, logits, mask, rows)
    assert 1 not in actions
    np.testing.assert_allclose(np.bincount(actions) / rows, [1 / 8, 0, 3 / 8, 4 / 8], atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_10000_actions_with_huge_logits(dtype):
    rng, distribution = np.random.default_rng(0), Categorical(10_000)
    logits = torch.tensor(rng.choice([-1e4, 1e4], (6, 10_000)), dtype=dtype, requires_grad=True)
    mask = rng.random((6, 10_000)) < 0.3
    mask[0] = logits[0] < 0  # every legal action is far below every illegal one
    action = samples(distribution, logits, torch.tensor(mask))
    assert mask[np.arange(6), action].all()

    log_prob, entropy = distribution.score(logits, torch.tensor(mask), torch.tensor(action))
    (100 * (log_prob + entropy)).sum().backward()
    assert entropy.isfinite().all()
    assert logits.grad.isfinite().all()
    assert not logits.grad[torch.tensor(~mask)].any()
    illegal = mask.argmin(1)
    log_prob, entropy = distribution.score(logits, torch.tensor(mask), torch.tensor(illegal))
    assert not log_prob.exp().any()
    assert torch.autograd.grad((log_prob + 100 * entropy).sum(), logits)[0].isfinite().all()


def test_a_models_own_infinite_logits():
    distribution, mask = Categorical(3), torch.tensor([[False, True, True]])
    assert distribution.greedy(torch.tensor([[np.nan, -np.inf, -np.inf]]), mask).tolist() == [1]
    assert distribution.score(torch.tensor([[-np.inf, 0, 0]]), None, torch.tensor([1]))[1] == pytest.approx(
        math.log(2)
    )


@pytest.mark.parametrize("logit", [np.nan, np.inf, 1e30])
def test_an_illegal_logit_does_not_matter(logit):
    scores = Categorical(3).score(
        torch.tensor([[logit, 0, 0]]), torch.tensor([[False, True, True]]), torch.tensor([1])
    )
    assert [each.item() for each in scores] == pytest.approx([-math.log(2), math.log(2)])


def test_a_nan_logit_is_an_error_only_for_a_legal_action():
    agent = ActorCriticAgent(EnvSpec(VECTOR, Discrete(3)))
    agent.model.policy.layers[-1].bias.data[:] = torch.tensor([np.nan, 9, 0])
    observation = [np.zeros((1, 3), np.float32)]
    assert agent.actor()(observation, np.array([[False, True, True]]), None)[0].tolist() == [1]
    with pytest.raises(FloatingPointError, match="NaN"):
        agent.actor()(observation, np.array([[True, True, False]]), None)


def test_gaussian_by_hand():
    distribution = Gaussian([0, -np.inf], [10, np.inf])
    distribution.log_std.data[:] = math.log(2)
    mean = torch.tensor([[0.2, 1.0]])
    # In the first dimension, 0 is the centre 5 and a unit is the radius 5.
    action = distribution.sample(mean, None, torch.tensor([[1.0, -0.5]])).detach()
    np.testing.assert_allclose(action, [[16, 0]], atol=1e-6)
    log_prob, entropy = distribution.score(mean, None, action)
    assert log_prob.item() == pytest.approx(-(1 + 0.25) / 2 - math.log(2 * math.pi * 4))
    assert entropy.item() == pytest.approx(math.log(2 * math.pi * math.e * 4))
