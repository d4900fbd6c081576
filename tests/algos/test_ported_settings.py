"""Value widths, activations, weight decay, value clipping, and functions as schedules."""

import copy
import math
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rlkit
from rlkit import A2C, DQN, PPO, SAC, ActorCriticAgent, Runner, UsageError
from rlkit.algos.optimizer import Optimizer
from rlkit.cli.main import main
from rlkit.errors import RlkitWarning
from rlkit.models.activations import ACTIVATIONS
from tests.capture.pairs import Pair, boxed, graphs, make, parameters
from tests.runners.test_resume import log_of
from tests.toys import parts, weights


def halving(steps):
    return 1e-3 * 0.5 ** (steps / 64)


def widths(mlp):
    return [layer.out_features for layer in mlp.layers]


def test_value_hidden_sizes_the_value_alone():
    model = make(PPO, agent={"value_hidden": [6, 7]})[1].agent.model
    assert (widths(model.policy), widths(model.value)) == ([8, 5], [6, 7, 1])
    agent = make(SAC, agent={"value_hidden": [6]})[1].agent
    assert list(map(widths, [agent.policy, *agent.critics])) == [[8, 4], [6, 1], [6, 1]]
    assert widths(make(DQN, agent={"value_hidden": [], "dueling": True})[1].agent.value) == [1]
    with pytest.raises(UsageError, match="Turn dueling on"):
        make(DQN, agent={"value_hidden": [6]})


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_its_torch_class(name):
    module, x = ACTIVATIONS[name].module, torch.linspace(-3, 3, 6).view(2, 3)
    agent = make(PPO, agent={"activation": module})[1].agent
    first, last = agent.model.value.layers
    assert agent.settings.activation == name
    torch.testing.assert_close(agent.model.value(x, None), last(module()(first(x))))
    with pytest.raises(UsageError, match="without brackets"):
        ActorCriticAgent(agent.spec, activation=module())


@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
@pytest.mark.parametrize(
    "name",
    [
        name if name == "gelu" else pytest.param(name, marks=pytest.mark.slow)
        for name in list(ACTIVATIONS)[2:]
    ],
)
def test_an_activation_is_captured(name):
    settings = {"value_clip_range": rlkit.Linear(0.02, 0.01, 64), "weight_decay": 0.1, "lr": 3e-3}
    pair = Pair(PPO, None, {"activation": name, "hidden": [256, 256]}, minibatch_size=32, **settings)
    pair.assert_alike(updates=2)
    assert graphs(pair.captured) == [1, 1]


def test_weight_decay_is_adamws_and_spares_log_std():
    ours = nn.ParameterDict({name: nn.Parameter(torch.tensor([1.0, -2.0])) for name in ("w", "log_std")})
    theirs = copy.deepcopy(ours)
    groups = [{"params": [theirs["w"]]}, {"params": [theirs["log_std"]], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.1, eps=1e-5, weight_decay=0.3)
    optimizer = Optimizer(ours.named_parameters, math.inf, 1e-5, weight_decay=0.3)
    optimizer.prepare()
    for step in range(4):
        for name in ours:
            theirs[name].grad = ours[name].grad.copy_(torch.tensor([step - 1.5, 2.0])).clone()
        optimizer.step(0.1)
        reference.step()
    torch.testing.assert_close(parameters(ours), parameters(theirs))


@pytest.mark.parametrize("kind", [PPO, A2C, DQN, SAC])
def test_weight_decay_reaches_every_algorithm(kind):
    sampler, algo = make(kind, boxed if kind is A2C else None, lr=1e-3, weight_decay=500)
    before = parameters(algo.agent)
    algo.update(sampler.collect(algo.agent))
    assert parameters(algo.agent).norm() < 0.6 * before.norm()
    with pytest.raises(UsageError, match="give it to your optimiser"):
        make(kind, weight_decay=0.1, optimizer=torch.optim.AdamW)


def test_a_value_is_clipped_around_the_old_one():
    _, agent, algo = parts("CartPole-v1", algo={"value_clip_range": 0.5})
    algo.value_clip_range.fill_(0.5)
    agent.model.value.layers[-1].weight.data.zero_()  # every value is 0
    zeros, ones = torch.zeros(3), torch.ones(3)
    minibatch = SimpleNamespace(observation=[torch.zeros(3, 4)], mask=None, past=None, action=zeros.long())
    vars(minibatch).update(weight=ones, advantage=zeros, old_log_prob=zeros, target=ones)
    minibatch.old_value = torch.tensor([-2.0, 0.25, 3.5])
    assert algo.loss(minibatch)[1]["value_loss"].item() == pytest.approx((2.5**2 + 1**2 + 2**2) / 3)
    with pytest.raises(UsageError, match="Leave it out"):
        PPO(agent, value_clip_range=0)
    with pytest.raises(UsageError, match="value_clip_range"):
        PPO(agent, clip_range_vf=0.2)


def test_a_lambda_resumes_exactly_when_given_again(capsys):
    def runner(folder, resume=False, lr=lambda steps: 1e-3 / (1 + steps)):
        built = parts("CartPole-v1", algo={"epochs": 1, "lr": lr})
        return Runner(*built, folder, quiet=True, resume=resume), built

    (whole, (_, agent, algo)), (first, _) = runner("a"), runner("b")
    whole.train(steps=128)
    first.train(steps=64)
    assert algo.lr == 1e-3 / 65
    assert tomllib.loads(Path("b/config.toml").read_text())["python_only"] == ["algo.lr"]
    assert main(["resume", "b"])
    assert "algo.lr came from Python code" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Give lr= again"):
        runner("b", resume=True, lr=None)
    second, (_, resumed, _) = runner("b", resume=True)
    second.train(steps=128)
    assert torch.equal(weights(resumed), weights(agent))


def test_an_importable_function_resumes_by_name_if_trusted(monkeypatch, tmp_path, capsys):
    rlkit.train("ppo", "a", env="CartPole-v1", steps=8, n_envs=1, horizon=8, algo={"lr": halving}, quiet=True)
    config = tomllib.loads(Path("a/config.toml").read_text())
    assert (config["algo"]["lr"], config.get("python_only")) == (f"{__name__}:halving", None)
    assert main(["resume", "a", "--steps", "16"]) == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert main(["resume", "a", "--steps", "24"])
    assert "--trust-code" in capsys.readouterr().err
    with pytest.raises(UsageError, match="trust_code"):
        rlkit.train("ppo", "a", resume=True, steps=24, algo={"epochs": 2})


@pytest.mark.parametrize(
    "function",
    [
        lambda p: 3e-4 * p,
        lambda p: 1e-5 + 3e-4 * p**0.5,
        lambda p: 3e-4 * 0.1 ** (1 - p),
        lambda progress_remaining: 3e-4,
    ],
)
def test_a_function_of_the_remaining_progress_is_refused(function):
    with pytest.raises(UsageError, match="progress_remaining"):
        make(PPO, lr=function)
    assert make(PPO, lr=lambda steps: function(max(0, 1 - steps / 99)))[1].settings.lr(0) == function(1)


@pytest.mark.parametrize(
    "function", [lambda p: 3e-4 * (1 - math.cos(math.pi * p)) / 2, lambda p: 1e-3 if p > 0.5 else 1e-4]
)
def test_a_function_that_may_take_either_gets_a_warning(function):
    with pytest.warns(RlkitWarning, match="progress_remaining"):
        make(PPO, lr=function)


def warm_restarts(steps):
    while steps >= 100_000:
        steps -= 100_000
    return 3e-4 * min(1, (steps + 1) / 1000)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", [warm_restarts, lambda s: 0.01 + 1e-8 * s, lambda s: min(1, s / 1e6)])
def test_rising_functions_of_the_steps_pass(function):
    assert make(PPO, entropy_coef=function)[1].settings.entropy_coef(7) == function(7)


def test_train_resumes_with_a_function_that_is_passed_again():
    options = {"algo": {"lr": lambda steps: 1e-3 / (1 + steps)}, "quiet": True}
    rlkit.train("ppo", "a", env="CartPole-v1", n_envs=1, horizon=8, iterations=1, **options)
    with pytest.raises(UsageError, match=r"algo\.lr came from Python"):
        rlkit.train("ppo", "a", resume=True, iterations=2)
    rlkit.train("ppo", "a", resume=True, iterations=2, **options)
    assert float(log_of("a")[-1]["lr"]) == pytest.approx(1e-3 / 9)


def test_a_warm_up_passes_and_results_are_checked():
    assert make(PPO, lr=lambda steps: 1e-3 * min(1, steps / 100))[1].settings.lr(50) == 5e-4
    with pytest.raises(UsageError, match=r"epsilon at step 0.*from 0 to 1"):
        make(DQN, epsilon=lambda steps: 2)
    sampler, algo = make(PPO, entropy_coef=lambda steps: 1 - steps / 10)
    algo.update(sampler.collect(algo.agent))
    with pytest.raises(UsageError, match=r"entropy_coef at step \d+.*at least 0"):
        algo.update(sampler.collect(algo.agent))
