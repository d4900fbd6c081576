import gym
import gymnasium
import numpy as np
import pytest

from rlkit import ActorCriticAgent, evaluate
from tests.toys import first_batch, parts


class Corridor:
    """The oldest API, with no base class. Action 1 would end it early, but is masked."""

    observation_space = gym.spaces.Tuple(
        (gym.spaces.Box(0, 9, (1,)), gym.spaces.Dict(noise=gym.spaces.Discrete(999)))
    )
    action_space = gym.spaces.Discrete(2)

    def seed(self, seed):
        self.rng = np.random.RandomState(seed)

    def action_masks(self):
        return [True, False]

    def reset(self):
        self.t = 0
        return [0], {"noise": self.rng.randint(999)}

    def step(self, action):
        self.t += 1
        return ([self.t], {"noise": 0}), 1, action == 1 or self.t == 2, {"TimeLimit.truncated": action == 0}


def test_four_values_and_timelimit_truncated(make_sampler):
    sampler = make_sampler(Corridor, 2, 4)
    batch = sampler.collect(ActorCriticAgent(sampler.spec))
    assert batch.observation["0"][:, 0, 0].tolist() == [0, 1, 2, 0, 1]
    assert batch.truncated[:, 0].tolist() == [False, True, False, False]
    assert not batch.terminated.any()
    noise = batch.observation["1"].noise
    np.testing.assert_array_equal(noise, first_batch(Corridor, 2, 4).observation["1"].noise)
    assert noise[0, 0] != noise[0, 1]


def test_old_gyms_own_frozen_lake_learns():
    def make(slippery=False):
        return gym.make("FrozenLake-v1", is_slippery=slippery)

    sampler, agent, algo = parts(make, 8, 128)
    while sampler.steps < 20_000:
        algo.update(sampler.collect(agent))
    assert evaluate(agent, make, 1).returns == [1]
    np.testing.assert_array_equal(*(first_batch(lambda: make(True)).observation for _ in range(2)))


@pytest.mark.parametrize("library", [gym, gymnasium])
def test_an_old_env_by_id(library, make_sampler):
    class Old(Corridor, gym.Env):
        pass

    env_id = f"Old{library.__name__}{id(make_sampler)}-v0"
    library.register(env_id, entry_point=Old)
    sampler = make_sampler(env_id)
    assert {episode.length for episode in sampler.collect(ActorCriticAgent(sampler.spec)).episodes} == {2}
