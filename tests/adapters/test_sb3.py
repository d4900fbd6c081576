import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rlkit import ActorCriticAgent, SerialSampler, UsageError, evaluate
from tests.toys import VECTOR, Counter, Masked, Sampled, first_batch

vec_env = pytest.importorskip("stable_baselines3.common.vec_env")


def dummy(make):
    return lambda num_envs: vec_env.DummyVecEnv([make] * num_envs)


def in_processes(make):
    return lambda num_envs: vec_env.SubprocVecEnv([make] * num_envs, "fork")


@pytest.mark.parametrize("space", [Box(-1, 1, (3,)), Dict(a=Discrete(2), b=Box(0, 1, (2,)))])
def test_each_env_gets_its_whole_action(space):
    def make():
        return Sampled(VECTOR, space)  # which checks them

    expected = first_batch(make).observation[0]
    for env in (dummy(make), lambda: dummy(make)(1), lambda: dummy(make)(4)):
        np.testing.assert_array_equal(first_batch(env).observation[0], expected)


@pytest.mark.parametrize("kind", [dummy, in_processes])
@pytest.mark.parametrize("convention", ["method", "info", "pettingzoo"])
def test_masks_are_found_in_each_place(kind, convention):
    def make():
        return Masked(convention)

    with SerialSampler(kind(make), 2, 16, seed=0) as sampler:
        agent = ActorCriticAgent(sampler.spec, seed=0)
        np.testing.assert_array_equal(sampler.collect(agent).mask, first_batch(make, 2).mask)
    assert evaluate(agent, kind(make), 3) == evaluate(agent, make, 3)


def test_its_wrappers_apply_to_final_observations_and_infos():
    def stack(env):
        return vec_env.VecMonitor(vec_env.VecFrameStack(env, 2))

    batch = first_batch(dummy(lambda: Counter(2, truncate=True)), 2, 4, preprocess=stack)
    assert batch.observation[:4, 0].tolist() == [[0, 0, 1, 0], [1, 0, 1, 1], [1, 1, 1, 2], [0, 0, 2, 0]]
    assert batch.truncated[:, 0].tolist() == [False, True, False, False]
    assert batch.episodes[0].info["episode"]["r"] == 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "norm_obs=True.*training=False"),
        ({"norm_obs": False}, None),
        ({"training": False}, None),
    ],
)
def test_vec_normalize_must_be_frozen_for_observations_and_leaves_returns_alone(options, named):
    def make(num_envs):
        return vec_env.VecMonitor(vec_env.VecNormalize(dummy(Counter)(num_envs), **options))

    for env in (make, lambda: make(1)):
        if named:
            with pytest.raises(UsageError, match=rf"VecNormalize\({named}"):
                SerialSampler(env)
        else:
            assert first_batch(env).episodes[0].total_reward == pytest.approx(6)


@pytest.mark.parametrize("kind", [dummy, in_processes])
def test_wrappers_inside_it_are_seen(kind):
    with pytest.raises(UsageError, match="NormalizeObservation"):
        SerialSampler(kind(lambda: gymnasium.wrappers.NormalizeObservation(Counter())), 2)
    with SerialSampler(kind(lambda: gymnasium.wrappers.ClipAction(Sampled(VECTOR, VECTOR))), 2) as sampler:
        assert sampler.spec.clipped_to == VECTOR
