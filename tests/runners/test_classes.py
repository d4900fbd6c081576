import functools
import sys

import pytest
import torch

from rlkit import PPO, ActorCriticAgent, Runner, SerialSampler, UsageError, load_policy, load_weights, train
from rlkit.cli.main import main
from rlkit.runners.run_paths import recorded_settings
from tests.runners.own_code import Flipped, Leaning, WithBonus
from tests.toys import ROOT, run, weights

OWN = "tests.runners.own_code"


def runner(agent_class=ActorCriticAgent, algo_class=PPO, folder="run", **options):
    sampler = SerialSampler("CartPole-v1", 2, 16, seed=0)
    agent = agent_class(sampler.spec, seed=0)
    return Runner(sampler, agent, algo_class(agent), folder, quiet=True, **options)


def test_a_loaded_policy_is_of_the_class_that_was_trained():
    runner(Flipped).train(iterations=1)
    assert type(load_policy("run").agent) is Flipped
    with pytest.raises(UsageError, match=f"weights of a {OWN}:Flipped"):
        load_policy("run", agent_class=ActorCriticAgent)
    with pytest.raises(UsageError, match="Flipped"):
        load_weights(runner(folder="other").agent, "run")


def test_a_class_that_cannot_be_imported_is_asked_for(capsys):
    class Local(Flipped):
        pass

    class LocalAlgo(PPO):
        pass

    runner(Local, LocalAlgo).train(iterations=1)
    with pytest.raises(UsageError, match="agent_class=Local"):
        load_policy("run")
    assert type(load_policy("run", agent_class=Local).agent) is Local
    assert main(["resume", "run", "--more-steps", "1"]) == 2
    assert "LocalAlgo" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"is a run of .*LocalAlgo, not of ppo"):
        runner(Local, resume=True)
    assert runner(Local, LocalAlgo, resume=True).train(iterations=2)["iteration"] == 2


def test_a_subclass_gets_its_own_arguments_again():
    runner(lambda spec, seed: Leaning(spec, 50.0, seed=seed)).train(iterations=1)
    policy = load_policy("run")
    assert (policy.agent.bonus, policy.act([0, 0, 0, 0])) == (50, 1)
    assert main(["resume", "run", "--more-steps", "1"]) == 2  # config.toml cannot say that bonus is 50

    runner(functools.partial(Leaning, bonus=-50, shape=abs), folder="other").train(iterations=1)
    with pytest.raises(UsageError, match="shape, which a checkpoint cannot hold"):
        load_policy("other")
    assert load_policy("other", agent_class=functools.partial(Leaning, shape=abs)).agent.bonus == 50


def test_the_command_resumes_subclasses_exactly(tmp_path):
    (unbroken := runner(Flipped, WithBonus, "unbroken")).train(iterations=3)
    runner(Flipped, WithBonus).train(iterations=1)
    command = [sys.executable, "-m", "rlkit", "resume", tmp_path / "run", "--steps", "96"]
    assert run(command, ROOT).returncode == 0
    assert torch.equal(weights(load_policy("run").agent), weights(unbroken.agent))


def test_classes_are_named_as_module_and_class():
    words = f"train {OWN}:WithBonus --agent-class {OWN}:Flipped --preset cartpole --steps 1 --run-dir run"
    assert main(words.split()) == 0
    assert type(load_policy("run").agent) is Flipped
    with open("run/progress.csv") as log:
        assert "bonus" in log.readline()
    with pytest.raises(UsageError, match="must be a subclass of QAgent"):
        train("dqn", env="CartPole-v1", steps=1, agent_class=f"{OWN}:Flipped")


def test_a_constructors_own_defaults_and_fixed_settings_stand():
    options = {"env": "CartPole-v1", "steps": 1, "horizon": 4, "agent_class": f"{OWN}:Leaning"}
    train(f"{OWN}:Cautious", "run", **options)
    assert main(["resume", "run", "--more-steps", "1"]) == 0
    config = recorded_settings("run")
    assert (config["algo"]["lr"], config["algo"]["epochs"], config["agent"]["hidden"]) == (1e-5, 1, [3])
    with pytest.raises(UsageError, match="sets epochs to 1 itself, so it cannot be 7"):
        train(f"{OWN}:Cautious", **options, algo={"epochs": 7})
