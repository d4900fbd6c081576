"""Evaluation on one instance of a tensor env, with an episode in each of its envs."""

import csv
import json
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium.wrappers.vector import NormalizeReward, NumpyToTorch

from rlkit import (
    DQN,
    PPO,
    ActorCriticAgent,
    Case,
    DeviceSampler,
    QAgent,
    Runner,
    SerialSampler,
    UsageError,
    evaluate,
)
from rlkit.cli.main import main
from rlkit.errors import RlkitWarning
from tests.simulator import Simulator
from tests.toys import weights

CART_POLE = "rlkit_envs:TensorCartPole-v0"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def paying(sampler, reward=0.5, **options):
    """An agent whose greedy action, which a Simulator pays, is `reward`."""
    agent = ActorCriticAgent(sampler.spec, **options)
    agent.model.policy.layers[-1].weight.data.zero_()
    agent.model.policy.layers[-1].bias.data.fill_(reward)
    return agent


def once(made, size=None, **options):
    def make(num_envs, device):
        assert not made, "a second instance"
        made.append(Simulator(size or num_envs, device, **options))
        return made[0]

    return make


def log_of(run):
    return list(csv.DictReader(Path(run, "progress.csv").read_text().splitlines()))


@pytest.mark.parametrize("device", DEVICES)
def test_each_env_counts_as_often_however_short_its_episodes(device):
    sampler = DeviceSampler(once([]), 20, 8, device=device)
    result = evaluate(paying(sampler), sampler, 43)  # the agent is on the CPU, as a loaded one is
    assert result.lengths == [*range(1, 21), *range(1, 21), 1, 2, 3]
    assert result.returns == [length / 2 for length in result.lengths]
    assert result.infos == [{"age": length, "success": length % 2 == 0} for length in result.lengths]
    assert (result.cut_episodes, sampler.steps) == (0, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reward", [0.5, -0.5])
def test_a_cut_episode_has_its_return_and_info_at_the_limit(device, reward):
    sampler, cuts = DeviceSampler(partial(Simulator, shortest=17), 5, 8, device=device), []
    result = evaluate(paying(sampler, reward), sampler, 5, step_limit=19, on_cut=cuts.append)
    assert result.lengths == result.metric("age") == [17, 18, 19, 19, 19]
    assert result.returns == [reward * length for length in result.lengths]
    assert (result.cut, cuts) == ([False] * 3 + [True] * 2, [19, 19])
    assert result.stalled == [is_cut and reward < 0 for is_cut in result.cut]
    assert result.infos[3]["success"] is True


def test_returns_are_those_beneath_a_reward_normaliser():
    def make(num_envs):
        return NumpyToTorch(NormalizeReward(gymnasium.make_vec("CartPole-v1", num_envs)))

    sampler = DeviceSampler(make, 16, 8)
    result = evaluate(ActorCriticAgent(sampler.spec, seed=0), sampler, 16, stochastic=True, step_limit=20)
    assert result.returns == result.lengths
    assert 0 < result.cut_episodes < 16


def test_the_seed_decides_the_episodes_and_each_round_has_its_own():
    sampler = DeviceSampler("rlkit_envs:TensorConnectFour-v0", 32, 8)
    agent = ActorCriticAgent(sampler.spec, recurrent="gru", seed=0)
    first = evaluate(agent, sampler, 64, seed=1)
    sampler.collect(agent)
    assert evaluate(agent, sampler, 64, seed=1) == first
    assert first.lengths[:32] != first.lengths[32:]
    for other in ({"seed": 2}, {"seed": 1, "stochastic": True}):
        assert evaluate(agent, sampler, 64, **other) != first


def test_a_stop_drops_the_round_under_way():
    made = []
    sampler = DeviceSampler(once(made), 20, 8)
    assert evaluate(paying(sampler), sampler, 20, stop=lambda: bool(made[0].age.max() > 10)).returns == []
    assert sampler.collect(paying(sampler)).first[0].all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_evaluates_on_its_only_instance(device):
    sampler = DeviceSampler(once([]), 4, 8, device=device)
    agent = ActorCriticAgent(sampler.spec, critic_only=["critic"], device=device)
    options = {"eval_every_steps": 1, "eval_episodes": 8, "info_keys": ["age", "success"]}
    Runner(sampler, agent, PPO(agent), "run", quiet=True, **options).train(iterations=2)
    assert [(float(row["eval_age_mean"]), float(row["eval_success_mean"])) for row in log_of("run")] == [
        (2.5, 0.5)
    ] * 2


@pytest.mark.parametrize(
    ("agent_class", "make_algo"), [(ActorCriticAgent, PPO), (QAgent, partial(DQN, learning_starts=64))]
)
def test_evaluations_leave_training_on_a_pure_env_as_it_was(agent_class, make_algo):
    def trained(run, **options):
        sampler = DeviceSampler(CART_POLE, 8, 16, seed=0)
        agent = agent_class(sampler.spec, seed=0)
        Runner(sampler, agent, make_algo(agent, compile=False), run, quiet=True, **options).train(
            iterations=3
        )
        return weights(agent)

    torch.testing.assert_close(trained("a", eval_every_steps=1), trained("b"), atol=0, rtol=0)
    assert all(float(row["eval_return_mean"]) > 5 for row in log_of("a"))


def test_a_stage_s_env_is_not_evaluated():
    sampler = DeviceSampler(Simulator, 2, 8, env_args={"shortest": 5})
    agent, stages = paying(sampler), [{"env_args": {"shortest": 1}, "steps": 20}]
    runner = Runner(
        sampler, agent, PPO(agent), "run", quiet=True, stages=stages, eval_every_steps=1, info_keys=["age"]
    )
    with pytest.warns(RlkitWarning, match="after the last stage"):
        runner.train(iterations=2)
    assert [row["eval_age_mean"] for row in log_of("run")] == ["", "5.5"]


@pytest.mark.parametrize(("size", "lengths"), [(None, [1, 2, 3, 1, 2]), (4, [1, 2, 3, 4, 1])])
def test_n_envs_makes_one_instance_of_a_factory(size, lengths):
    made, agent = [], paying(SerialSampler(Simulator))
    assert evaluate(agent, once(made, size), 5, n_envs=3).lengths == lengths
    assert made[0].closed


def test_the_command_line_evaluates_side_by_side(capsys):
    size = "--n-envs 16 --horizon 8 --steps 1 --env-args max_episode_steps=5"
    assert not main(
        f"train ppo --env {CART_POLE} --mode device {size} --eval-every-steps 1 --run-dir run".split()
    )
    assert float(log_of("run")[0]["eval_return_mean"]) == 5
    assert not main(["eval", "run", "--episodes", "5000", "--n-envs", "5000", "--json"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["returns"] == [5] * 5000


def test_what_a_sampler_s_env_cannot_do_is_refused():
    sampler = DeviceSampler(Simulator, 2, 8)
    agent = paying(sampler)
    for call, message in [
        (lambda: evaluate(agent, SerialSampler(Simulator)), "Only a DeviceSampler"),
        (
            lambda: evaluate(agent, sampler, env_args={"shortest": 2}, workers=2),
            "Leave out env_args and workers",
        ),
        (lambda: evaluate("random", sampler), "any other policy"),
        (lambda: evaluate(agent, sampler, [Case(0)]), "list of cases"),
        (lambda: evaluate(agent, DeviceSampler(CART_POLE)), "another kind of env"),
        (
            lambda: Runner(sampler, agent, PPO(agent), eval_every_steps=1, eval_workers=1),
            "Leave out eval_workers",
        ),
        (
            lambda: Runner(sampler, agent, PPO(agent), eval_every_steps=1, eval_n_envs=1),
            "Leave out eval_n_envs",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    assert sampler.collect(agent).steps


def test_an_env_without_the_critic_s_keys_plays_alike():
    def bare(num_envs, device):
        env = Simulator(num_envs, device)
        del env.single_observation_space.spaces["critic"], env.observation["critic"]
        return env

    agent = ActorCriticAgent(SerialSampler(Simulator).spec, critic_only=["critic"], recurrent="gru")
    assert evaluate(agent, bare, 4, n_envs=4) == evaluate(agent, Simulator, 4, n_envs=4)


def test_a_captured_agent_s_evaluations_share_one_graph():
    sampler = DeviceSampler("rlkit_envs:TensorConnectFour-v0", 16, 8)
    agent = ActorCriticAgent(sampler.spec, seed=0)
    expected, agent.is_captured = evaluate(agent, sampler, 48), True
    assert evaluate(agent, sampler, 48) == evaluate(agent, sampler, 48) == expected
    with sampler.lent(0) as collector:
        assert collector._stepper.captured.graphs == 1
