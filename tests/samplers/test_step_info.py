"""`step_info_keys`: each step's info in the batch and in a loss."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import NumpyToTorch

from rlkit import PPO, ActorCriticAgent, DeviceSampler, EnvError, SerialSampler
from rlkit.errors import RlkitWarning
from tests.samplers.tensor_toys import Corridor, Simulator
from tests.toys import Jobs, parts

KEYS = ["cost", "load", "late"]


class Quiet(Jobs):
    """Without the text that NumpyToTorch refuses."""

    def step(self, action):
        *result, info = super().step(action)
        return *result, {key: info[key] for key in info if key != "name"}


def vector(num_envs, mode):
    return SyncVectorEnv([partial(Quiet, length=3 + i) for i in range(num_envs)], autoreset_mode=mode)


def check(sampler):
    agent = ActorCriticAgent(sampler.spec, seed=0)
    for _ in range(3):
        batch = sampler.collect(agent).numpy()
        valid, (job, step, _) = batch.valid, np.moveaxis(batch.observation[:-1], -1, 0)
        assert valid.any()
        np.testing.assert_array_equal(batch.info["cost"], valid * (step + 1))
        np.testing.assert_array_equal(batch.info["load"], valid[..., None] * np.stack([job, step + 1], -1))
        np.testing.assert_array_equal(batch.info["late"], np.where(valid, np.where(step == 1, 1, np.nan), 0))


def test_every_mode(make_sampler):
    check(make_sampler(Jobs, 3, 7, step_info_keys=KEYS))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_gives_the_info_of_the_step_and_not_of_the_reset_after_it(mode):
    check(SerialSampler(partial(vector, mode=mode), 3, 7, seed=0, step_info_keys=KEYS))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_device_mode(mode):
    check(DeviceSampler(lambda num_envs: NumpyToTorch(vector(num_envs, mode)), 3, 7, step_info_keys=KEYS))


@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
def test_a_captured_step():
    sampler = DeviceSampler(Corridor, 4, 12, seed=0, step_info_keys=["time"])
    agent = PPO(ActorCriticAgent(sampler.spec), compile=True).agent
    batch = sampler.collect(agent)
    assert torch.equal(batch.info["time"], batch.valid * (1.0 + batch.observation["cell"][1:]).double())


@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
@pytest.mark.parametrize("compile", [False, True])
def test_a_loss_gets_the_info_of_its_own_steps(compile):
    class Checks(PPO):
        def loss(self, minibatch):
            loss, stats = super().loss(minibatch)
            error = minibatch.info["cost"] - minibatch.observation[:, 1] - 1
            return loss, stats | {"error": error.abs().max(), "cost": minibatch.info["cost"].mean()}

    sampler, agent, _ = parts(Jobs, step_info_keys=["cost"])
    algo = Checks(agent, compile=compile, epochs=1)
    for _ in range(2):
        stats = algo.update(sampler.collect(agent))
        assert stats["error"] == 0 < stats["cost"]


def test_text_is_refused_with_the_env_and_the_step():
    sampler, agent, _ = parts(Jobs, step_info_keys=["name"])
    with pytest.raises(EnvError, match=r"env 0 .* step 1 .*info\['name'\] is 'a job'.* one number"):
        sampler.collect(agent)


@pytest.mark.parametrize("make", [partial(SerialSampler, Jobs), partial(DeviceSampler, Simulator)])
def test_a_key_that_never_comes_is_named(make):
    sampler = make(2, 8, step_info_keys=["cots"])
    with pytest.warns(RlkitWarning, match="cots"):
        sampler.collect(ActorCriticAgent(sampler.spec))
