"""Vector envs in torch, in the modes and commands that work in numpy."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import ArrayConversion, NumpyToTorch

import rlkit
from rlkit import PPO, ActorCriticAgent, EnvError, SerialSampler, UsageError, evaluate
from rlkit.cli.main import main
from rlkit.experiments.demonstrations import record
from tests.simulator import Simulator
from tests.toys import arrays_of, first_batch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("final_key", "final_age"), [(None, 1), ("final_obs", 2), ("final_observation", 2)])
def test_a_time_out_bootstraps_from_the_final_observation_or_the_one_before(device, final_key, final_age):
    env_args = {"device": device, "final_key": final_key}
    batch = first_batch(Simulator, 2, 6, env_args=env_args)
    assert batch.observation.policy[:6, 1, 0].tolist() == [0, 1, final_age, 0, 1, final_age]
    assert batch.truncated[:, 1].tolist() == [False, True, False] * 2
    assert batch.valid[:, 1].tolist() == [True, True, False] * 2
    assert [(each.length, each.info["age"]) for each in batch.episodes if each.env == 1] == [(2, 2)] * 2

    steps = record("random", Simulator, 1, env_args=env_args | {"shortest": 2, "truncates": True}).steps
    assert steps.observation.policy[:, 0].tolist() == [0, 1, final_age]


def test_every_mode_gives_it_tensors(make_sampler):
    sampler = make_sampler(Simulator)
    agent = ActorCriticAgent(sampler.spec)
    batch = sampler.collect(agent)
    assert isinstance(batch.reward, np.ndarray)
    np.testing.assert_array_equal(batch.reward[batch.valid], batch.action[batch.valid].clip(-1, 1)[:, 0])
    assert np.isfinite(list(PPO(agent).update(batch).values())).all()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_numpy_to_torch_changes_nothing(env):
    def plain(num_envs):
        return gymnasium.make_vec(env, num_envs, "sync", max_episode_steps=12)

    def in_torch(num_envs):
        return NumpyToTorch(plain(num_envs))

    np.testing.assert_equal(*(arrays_of(first_batch(make)) for make in (plain, in_torch)))
    for policy in (ActorCriticAgent(SerialSampler(plain).spec), "random"):
        assert evaluate(policy, in_torch, 3) == evaluate(policy, plain, 3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [None, 5])
def test_each_command_starts_a_simulator_once_whatever_its_size(device, size):
    made = []

    def make(num_envs):
        made.append(Simulator(size or num_envs, device, shortest=3))
        return made[-1]

    agent = ActorCriticAgent(SerialSampler(Simulator).spec)
    policies = {"trained": agent, "rule": lambda seen: torch.tensor(seen["policy"] / 2)}
    assert evaluate(agent, make, 200).lengths == [3] * 200
    assert rlkit.compare(policies, make, 2)["policies"]["rule"]["returns"] == [1.5, 1.5]
    assert record(agent, make, 2).steps.valid.sum() == 6
    assert [env.closed for env in made] == [True] * 3


def test_a_simulator_of_a_fixed_size_names_the_n_envs_that_fits():
    with pytest.raises(UsageError, match="n_envs=5"):
        SerialSampler(lambda: Simulator(5), 4)
    assert first_batch(lambda: Simulator(5), 5).valid.any()


def test_a_numpy_env_still_owes_its_final_observation():
    with pytest.raises(EnvError, match="final observation is missing"):
        first_batch(lambda num_envs: ArrayConversion(Simulator(num_envs), torch, np))


def test_an_episode_is_the_one_that_its_seed_gives_by_hand():
    name = "rlkit_envs:TensorConnectFour-v0"
    agent, env = ActorCriticAgent(SerialSampler(name).spec, seed=0), gymnasium.make_vec(name)
    result, policy = evaluate(agent, name, 60, seed=7), rlkit.Policy(agent)
    for i in (0, 30, 59):
        (board, info), length, is_over = env.reset(seed=7 + i), 0, False
        while not is_over:
            board, reward, is_over, _, info = env.step([policy.act(board, info["action_mask"])])
            length += 1
        assert (result.returns[i], result.lengths[i]) == (reward.item(), length)


def test_the_commands_take_a_tensor_env_by_name(capsys):
    for line in (
        "train ppo --env rlkit_envs:TensorCartPole-v0 --env-args max_episode_steps=5 --steps 1 --run-dir run",
        "compare run random --episodes 2 --out results",
        "play run --out run.gif",
        "record run --episodes 2 --out shown",
        "eval run --episodes 2 --json",
    ):
        assert not main(line.split())
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["returns"] == [5, 5]
    assert Path("run.gif").stat().st_size > 1000
