import gymnasium
import numpy as np
import pytest
import torch

from rlkit import EnvError, Policy, UsageError, evaluate
from tests.toys import Counter, Masked, Sampled, UsesGlobals, parts, weights


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("convention", ["method", "info", "rllib", "tianshou"])
def test_evaluation_applies_masks_unasked(convention, stochastic):
    _, agent, _ = parts(lambda: Masked(convention), mask_key="mask" if convention == "tianshou" else None)
    # The env raises at an illegal action.
    assert evaluate(agent, lambda: Masked(convention), 20, stochastic=stochastic).lengths == [5] * 20


def test_a_masked_policy_needs_a_mask():
    policy = Policy(parts("Taxi-v4")[1])
    with pytest.raises(UsageError, match=r"trained with masks.*info\['action_mask'\]"):
        policy.act(7)
    with pytest.raises(UsageError, match="no legal action"):
        policy.act(7, mask=[0] * 6)
    assert [policy.act(7, mask=mask) for mask in np.eye(6)] == [0, 1, 2, 3, 4, 5]


def test_evaluation_follows_the_mask_options_of_training():
    with pytest.raises(EnvError, match="illegal action"):
        evaluate(parts(lambda: Masked("rllib"), masks=False)[1], lambda: Masked("rllib"))
    with pytest.raises(UsageError, match="no masks"):
        evaluate(parts(Masked)[1], lambda: Masked(None))


def test_a_mask_in_the_observation_is_used():
    policy = Policy(parts(lambda: Masked("pettingzoo"))[1])
    assert [policy.act({"observation": [0, 0, 0], "action_mask": mask}) for mask in np.eye(5)] == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_greedy_by_default_and_seeded_when_stochastic():
    policy = Policy(parts(Sampled)[1])

    def actions(**options):
        policy.reset(seed=1)
        return [policy.act([0.1, 0.2, 0.3], **options) for _ in range(30)]

    assert len(set(actions())) == 1
    assert len(set(actions(stochastic=True))) == 3
    assert actions(stochastic=True) == actions(stochastic=True)


def test_episode_i_is_reset_with_seed_plus_i_and_long_ones_count():
    class AsLongAsItsSeed(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = seed**5
            return super().reset(seed=seed)

    result = evaluate(parts(Counter)[1], AsLongAsItsSeed, 3, seed=2)
    assert result.lengths == [32, 243, 1024]
    assert result.returns == [528, 29_646, 524_800]


def test_evaluation_repeats_and_leaves_the_agent_alone():
    def make():
        return gymnasium.wrappers.TimeLimit(UsesGlobals(), 4)

    sampler, agent, algo = parts(make)
    algo.update(sampler.collect(agent))
    before = weights(agent)
    assert evaluate(agent, make, 3, stochastic=True) == evaluate(agent, make, 3, stochastic=True)
    assert torch.equal(weights(agent), before)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_acts_for_itself(workers):
    class Fixed(Policy):
        def __init__(self, agent, action):
            super().__init__(agent)
            self.action = action

        def act(self, *_, **__):
            return self.action

    class PaysTheAction(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, action, *rest

    assert evaluate(Fixed(parts(Counter)[1], 7), PaysTheAction, 2, workers=workers).returns == [21, 21]


def test_another_kind_of_env_is_refused():
    with pytest.raises(UsageError, match=r"Box\(\(6,\), float32\), not Box\(\(4,\)"):
        evaluate(parts("CartPole-v1")[1], "Acrobot-v1")


def test_a_failure_names_episode_and_step():
    with pytest.raises(EnvError, match="step 1 of the episode with seed 4: ZeroDivisionError"):
        evaluate(parts(Counter)[1], lambda: Counter(change=lambda *_: 1 / 0), seed=4)
