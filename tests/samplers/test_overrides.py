"""`override_env_args`, and what else of a sampler must last a resume."""

import gymnasium
import numpy as np
import pytest
import torch

from rlkit import PPO, ActorCriticAgent, Runner, SerialSampler, Tracker
from rlkit.errors import RlkitWarning
from tests.toys import Counter, Masked, parts, weights


def runner_of(sampler, **options):
    agent = ActorCriticAgent(sampler.spec, seed=0)
    return Runner(sampler, agent, PPO(agent), "run", quiet=True, **options)


def lengths(sampler):
    return {episode.length for episode in sampler.collect(ActorCriticAgent(sampler.spec)).episodes}


@pytest.mark.filterwarnings("ignore:.*could not be replayed")
def test_overrides_last_a_resume_and_can_be_taken_back(make_sampler):
    (first := make_sampler(Masked)).override_env_args({"length": 2})
    runner_of(first).train(iterations=1)
    runner_of(second := make_sampler(Masked), resume=True)
    assert lengths(second) == {2}
    second.override_env_args({})
    assert lengths(second) == {5}


class Scaled(Masked):
    """Draws its rewards' scale as it is made."""

    def __init__(self, weights=(1,)):
        super().__init__()
        self.scale = np.random.rand() * sum(weights)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.scale, *rest


def test_resume_is_exact_though_the_program_gives_its_overrides_again():
    def train(folder, *limits, resume=False):
        sampler, agent, algo = parts(Scaled)
        runner = Runner(sampler, agent, algo, folder, quiet=True, resume=resume)
        for iterations in limits:
            runner.train(iterations=iterations)
            sampler.override_env_args({"weights": np.array([1, 2])})
        return weights(agent)

    train("broken", 1, 2)
    assert torch.equal(train("broken", 3, 4, resume=True), train("whole", 1, 4))


def test_a_value_that_was_changed_in_place_is_a_new_override():
    sampler, sizes = SerialSampler(lambda sizes=(3,): Counter(sizes[0]), 1, 8), [2]
    sampler.override_env_args({"sizes": sizes})
    sizes[0] = 4
    sampler.override_env_args({"sizes": sizes})
    assert lengths(sampler) == {4}


@pytest.mark.filterwarnings("ignore:.*could not be replayed")
def test_an_object_among_the_overrides_is_asked_for_again():
    overrides = {"length": 2, "form": lambda mask: mask}
    (first := SerialSampler(Masked)).override_env_args(overrides)
    runner_of(first).train(iterations=1)
    with pytest.warns(RlkitWarning, match=r"\['form'\].*override_env_args"):
        runner_of(SerialSampler(Masked), resume=True)
    (third := SerialSampler(Masked)).override_env_args(overrides | {"length": 3})
    runner_of(third, resume=True)
    assert lengths(third) == {2}


@pytest.mark.filterwarnings("ignore::rlkit.errors.RlkitWarning")
@pytest.mark.parametrize("before", [[], [{"env_args": {"length": 2}, "steps": 9999}]])
def test_a_stage_that_was_added_or_edited_before_resuming_takes_effect(before):
    runner_of(SerialSampler(Masked), stages=before).train(iterations=1)
    stages = [{"env_args": {"length": 4}, "steps": 9999}]
    runner_of(sampler := SerialSampler(Masked), resume=True, stages=stages)
    assert lengths(sampler) == {4}


def test_the_longest_episode_counts_one_under_way_up_to_a_thousand():
    def longest(sampler, batches):
        agent = ActorCriticAgent(sampler.spec)
        return [sampler.collect(agent) and sampler.longest_episode for _ in range(batches)]

    first, second = (SerialSampler(lambda: Counter(1500), 1, 400, seed=0) for _ in range(2))
    assert (first.longest_episode, longest(first, 1)) == (None, [400])
    second.load_state_dict(first.state_dict())
    assert longest(first, 3) == longest(second, 3) == [800, 1000, 1500]
    assert longest(SerialSampler(lambda: Counter(7, truncate=True), 2, 5), 6) == [5, 7, 7, 7, 7, 7]


def test_even_episodes_start_anew_with_new_envs_also_across_a_resume():
    sampler, agent, _ = parts(Counter, 2, 7)
    first, second = Tracker(), Tracker()
    assert [first.add(sampler.collect(agent))["even_episodes"] for _ in range(2)] == [4, 8]
    second.load_state_dict(first.state_dict())
    sampler.override_env_args({"length": 2})
    batch = sampler.collect(agent)
    assert first.add(batch)["even_episodes"] == second.add(batch)["even_episodes"] == 6


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("horizon", [3, 4, 5])
def test_a_truncation_at_a_batchs_edge_is_not_taken_for_new_envs(mode, horizon):
    def make(num_envs):
        return gymnasium.vector.SyncVectorEnv(
            [lambda: Counter(truncate=True)] * num_envs, autoreset_mode=mode
        )

    (sampler, agent, _), tracker = parts(make, 1, horizon), Tracker()
    for _ in range(12):
        row = tracker.add(sampler.collect(agent))
        assert row["even_episodes"] == row["episodes"]
