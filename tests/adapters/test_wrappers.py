import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlkit import ActorCriticAgent, ActorQAgent, EnvSpec, Policy, SerialSampler, UsageError, evaluate
from rlkit.experiments.demonstrations import record
from tests.toys import VECTOR, Counter, Sampled, first_batch

BOUNDS = Box(np.float32([2, -9]), np.float32([4, -5]))


def around(name, place, make=Counter, frozen=False):
    """A factory whose env has gymnasium's wrapper of this name in this place."""

    def wrapped(env, module=wrappers):
        env = getattr(module, name)(env)
        if frozen:
            env.update_running_mean = False
        return module.RecordEpisodeStatistics(env)

    def single():
        return wrapped(make())

    return {
        "single": single,
        "vector": lambda num_envs: wrapped(SyncVectorEnv([make] * num_envs), wrappers.vector),
        "inside": lambda num_envs: SyncVectorEnv([single] * num_envs),
        "inside one": lambda: SyncVectorEnv([single]),
        "in processes": lambda num_envs: AsyncVectorEnv([single] * num_envs, context="fork"),
    }[place]


everywhere = pytest.mark.parametrize("place", ["single", "vector", "inside", "inside one", "in processes"])


@everywhere
def test_an_observation_normalizer_is_refused_until_it_is_frozen(place):
    name = "NormalizeObservation"
    with SerialSampler(around(name, place, frozen=True), 2) as sampler:
        agent = ActorCriticAgent(sampler.spec)
    assert evaluate(agent, around(name, place, frozen=True), 1).return_mean == pytest.approx(6)
    message = f"wrapped in {name}.*Remove it.*update_running_mean = False"
    with pytest.raises(UsageError, match=message):
        SerialSampler(around(name, place), 2)
    with pytest.raises(UsageError, match=message):
        evaluate(agent, around(name, place), 1)


def test_random_play_does_not_mind_an_observation_normalizer():
    assert evaluate("random", around("NormalizeObservation", "single"), 1).returns == [6]


@pytest.mark.parametrize("place", ["single", "vector", "inside", "inside one"])
def test_normalized_rewards_train_and_those_beneath_them_score(place):
    make = around("NormalizeReward", place)
    batch = first_batch(make, 2, 8)
    # The first return is 1. With it the variance is about 2e-4, or half of that if two envs share it.
    assert batch.reward[0, 0] == pytest.approx(100 if place == "vector" else 70.7, rel=0.01)
    assert [episode.total_reward for episode in batch.episodes] == [6] * 4
    assert evaluate("random", make, 2).returns == [6, 6]
    assert record("random", make, 1).steps.reward.tolist() == [1, 2, 3]


def test_rewards_beneath_a_normalizer_add_up_over_an_action_repeat_and_survive_a_replay():
    def repeat(env):
        return wrappers.MaxAndSkipObservation(wrappers.ClipReward(wrappers.NormalizeReward(env), 0, 1), 2)

    first, second = (SerialSampler(lambda: Counter(4), 1, 1, seed=0, preprocess=repeat) for _ in range(2))
    agent = ActorCriticAgent(first.spec)
    assert first.collect(agent).reward.tolist() == [[2]]
    second.load_state_dict(first.state_dict())
    assert [episode.total_reward for episode in second.collect(agent).episodes] == [10]


def test_a_reward_normalizer_in_other_processes_must_be_frozen():
    with pytest.raises(UsageError, match=r"NormalizeReward inside.*Wrap the vector env"):
        SerialSampler(around("NormalizeReward", "in processes"), 2)
    frozen = around("NormalizeReward", "in processes", frozen=True)
    assert evaluate("random", frozen, 1).return_mean == pytest.approx(6)


def test_normalized_rewards_are_no_input_of_a_policy():
    spec = SerialSampler(around("NormalizeReward", "single")).spec
    with pytest.raises(UsageError, match="leave out previous_reward"):
        ActorCriticAgent(spec, recurrent="gru", previous_reward=True)


def test_old_gyms_normalizers_are_seen():
    def under(name):
        return lambda: gym.Wrapper(getattr(gym.wrappers, name)(gym.make("CartPole-v1")))

    with pytest.raises(UsageError, match="NormalizeObservation"):
        SerialSampler(under("NormalizeObservation"))
    result = evaluate("random", under("NormalizeReward"), 2)
    assert result.returns == result.lengths


def test_old_gyms_vector_env_is_not_taken_for_a_single_one():
    with pytest.raises(UsageError, match="vector env of old gym"):
        SerialSampler(lambda: gym.vector.make("Pendulum-v1", 2, asynchronous=False))


def test_a_wrapper_that_only_shares_the_name_is_taken():
    class NormalizeObservation(gymnasium.ObservationWrapper):
        def observation(self, observation):
            return observation / 4

    assert first_batch(lambda: NormalizeObservation(Counter())).observation[0, 0].tolist() == [0.25, 0]


@everywhere
def test_agents_that_need_bounds_use_those_that_clip_action_hides(place):
    make = around("ClipAction", place, lambda: Sampled(VECTOR, BOUNDS))
    with SerialSampler(make, 2, 200, seed=0) as sampler:
        spec = EnvSpec.from_json(sampler.spec.to_json())
        agents = [ActorCriticAgent(spec, distribution=kind, seed=0) for kind in ("beta", "squashed")]
        for agent in (ActorQAgent(spec, seed=0), *agents):
            actions = sampler.collect(agent).action.reshape(-1, 2)
            np.testing.assert_allclose([actions.min(0), actions.max(0)], [[2, -9], [4, -5]], atol=0.5)


def test_a_gaussian_keeps_the_units_that_clip_action_declares():
    make = around("ClipAction", "single", lambda: Sampled(VECTOR, BOUNDS))
    spec = SerialSampler(make).spec
    older = {key: value for key, value in spec.to_json().items() if key not in ("clipped_to", "version")}
    for agent in (ActorCriticAgent(spec), ActorCriticAgent(EnvSpec.from_json(older))):
        assert Policy(agent).act(np.zeros(3)) == pytest.approx([0, 0], abs=0.1)
        assert len(evaluate(agent, make, 2).returns) == 2


def test_other_hidden_bounds_are_another_env():
    agent = ActorQAgent(SerialSampler(around("ClipAction", "single", lambda: Sampled(VECTOR, BOUNDS))).spec)
    with pytest.raises(UsageError, match=r"clipped to Box\(0.0, 1.0"):
        evaluate(agent, around("ClipAction", "single", lambda: Sampled(VECTOR, Box(0, 1, (2,)))))


def test_bounds_behind_a_change_of_units_are_not_used():
    def make():
        return wrappers.TransformAction(wrappers.ClipAction(Sampled(VECTOR, BOUNDS)), lambda a: 9 * a, None)

    with pytest.raises(UsageError, match="needs bounds"):
        ActorQAgent(SerialSampler(make).spec)


@pytest.mark.parametrize("place", ["single", "inside", "in processes"])
@pytest.mark.parametrize(("value", "is_mask"), [(False, False), (None, False), (np.array([0, 1]), True)])
def test_an_attribute_action_mask_is_a_mask_only_if_it_is_no_setting(place, value, is_mask):
    def make():
        env = Counter()
        env.action_mask = value
        return env

    with SerialSampler(around("OrderEnforcing", place, make), 2) as sampler:
        assert bool(sampler.spec.mask_source) == is_mask
