"""`optimizer=`, and the optimisers' state across a resume."""

import copy
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from rlkit import PPO, SAC, TD3, Runner, UsageError
from rlkit.algos import ALGORITHMS
from rlkit.saving import file_format
from tests.capture.pairs import make, parameters
from tests.toys import ROOT, weights

MOMENTUM = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def trained(kind, folder, iterations, resume=False, **settings):
    sampler, algo = make(kind, **settings)
    Runner(sampler, algo.agent, algo, folder, resume=resume, quiet=True).train(iterations=iterations)
    return weights(algo.agent)


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_torchs_adam_gives_the_steps_of_the_built_in_one(kind):
    ours = trained(kind, "ours", 2, lr=1e-3)
    theirs = trained(kind, "theirs", 2, optimizer=partial(torch.optim.Adam, lr=1e-3, eps=kind.adam_eps))
    torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_resume_is_exact_and_needs_the_same_optimizer(kind):
    trained(kind, "broken", 1, optimizer=MOMENTUM)
    with pytest.raises(UsageError, match="trained with SGD"):
        trained(kind, "broken", 3, resume=True)
    resumed = trained(kind, "broken", 3, resume=True, optimizer=MOMENTUM)
    assert torch.equal(resumed, trained(kind, "whole", 3, optimizer=MOMENTUM))


@pytest.mark.parametrize(("settings", "lr"), [({}, 0.01), ({"lr": 0.5}, 0.5)])
def test_its_own_rate_stands_unless_lr_is_given_and_gradients_are_clipped_first(settings, lr):
    one_step = {"epochs": 1, "minibatch_size": 99, "max_grad_norm": 0.02}
    sampler, algo = make(PPO, optimizer=MOMENTUM, **one_step, **settings)
    before = parameters(algo.agent)
    assert algo.update(sampler.collect(algo.agent))["lr"] == lr
    assert (parameters(algo.agent) - before).norm() == pytest.approx(lr * 0.02, rel=1e-2)


def test_it_may_add_parameters_at_a_rate_of_their_own():
    extra = nn.Parameter(torch.zeros(()))

    class Pulling(PPO):
        def loss(self, minibatch):
            return extra, {}

    def optimizer(own):
        return torch.optim.SGD([{"params": own}, {"params": [extra], "lr": 0.25}], lr=1.0)

    sampler, algo = make(Pulling, optimizer=optimizer, lr=0.5, max_grad_norm=9)
    algo.update(sampler.collect(algo.agent))
    assert extra.item() == -4 * 0.125


def test_weight_decay_leaves_a_frozen_layer_and_a_swapped_one_learns():
    sampler, algo = make(PPO, optimizer=partial(torch.optim.AdamW, weight_decay=9))
    algo.update(sampler.collect(algo.agent))
    layers = algo.agent.model.value.layers
    layers[0].requires_grad_(False)
    layers[1] = nn.Linear(8, 1)
    before = [weights(layer) for layer in layers]
    algo.update(sampler.collect(algo.agent))
    assert [torch.equal(weights(layer), old) for layer, old in zip(layers, before, strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("optimizer", [None, MOMENTUM])
def test_a_copy_of_an_algo_learns_as_the_original_does(optimizer):
    sampler, algo = make(SAC, optimizer=optimizer)
    algo.update(sampler.collect(algo.agent))
    twin, batch = copy.deepcopy(algo), sampler.collect(algo.agent)
    assert twin.update(batch) == algo.update(batch)
    assert torch.equal(weights(twin.agent), weights(algo.agent))


@pytest.mark.parametrize("optimizer", ["adam", lambda _: None, MOMENTUM([torch.zeros(1)])])
def test_anything_but_a_function_for_an_optimizer_is_refused(optimizer):
    with pytest.raises(UsageError, match="must be a function such as"):
        make(PPO, optimizer=optimizer)


@pytest.mark.filterwarnings("ignore::rlkit.errors.RlkitWarning")  # library versions may have moved on
@pytest.mark.parametrize(
    ("kind", "agent", "numbers"),
    [
        (SAC, {}, {"critics.0": 1, "critics.1": 2}),
        (TD3, {"encoder": lambda _: nn.Linear(3, 3)}, {"encoder": 1, "critics.0": 2, "critics.1": 3}),
    ],
)
def test_a_run_of_format_1_keeps_adams_moments(kind, agent, numbers):
    """It numbered the parts that learn from the critics' loss."""
    run = shutil.copytree(ROOT / "tests/algos/format_1" / kind.name, Path("run"))
    saved = file_format.read(next(run.glob("checkpoints/step_*")))[1]["algo"]["adam"]
    sampler, algo = make(kind, "Pendulum-v1", agent)
    runner = Runner(sampler, algo.agent, algo, run, resume=True, quiet=True)
    for objective in algo.objectives.values():
        objective.optimizer.prepare()  # which starts any moment that it does not find at 0
    state, expected = algo.state_dict(), {"step": saved["critic"]["step"]}
    for part, number in numbers.items():
        for name, _ in algo.agent.get_submodule(part).named_parameters():
            for moment in ("mean", "square"):
                expected[f"{moment}.{part}.{name}"] = saved["critic"][f"{moment}.{number}.{name}"]
    torch.testing.assert_close(
        state["optimizers"], {"critic_loss": expected, "actor_loss": saved["policy"]}, atol=0, rtol=0
    )
    torch.testing.assert_close(state.get("tuner"), saved.get("temperature"), atol=0, rtol=0)
    assert (expected["step"], runner.train(iterations=3)["updates"]) == (8, 12)
