"""Capture begins by counts alone, so a resumed run equals an unbroken one, bit for bit."""

from functools import partial

import pytest
import torch

from rlkit import A2C, DDPG, DQN, PPO, R2D1, SAC, TD3, Runner, SerialSampler
from rlkit.algos import base
from tests.capture.pairs import graphs, make
from tests.conftest import MODES
from tests.toys import weights

slow = partial(pytest.param, marks=pytest.mark.slow)


def trained(folder, iterations, *args, resume=False, **settings):
    sampler, algo = make(*args, **settings)
    with sampler:
        Runner(sampler, algo.agent, algo, folder, resume=resume, quiet=True).train(iterations=iterations)
    return algo


@pytest.mark.parametrize(("limit", "count"), [("CAPTURE_AFTER_STEPS", 64), ("CAPTURE_AFTER_UPDATES", 8)])
@pytest.mark.parametrize(("compile", "expected"), [(None, [False, True]), (False, [False, False])])
def test_capture_begins_at_either_count_unless_it_is_off(limit, count, compile, expected, monkeypatch):
    monkeypatch.setattr(base, limit, count)
    (sampler, algo), found = make(PPO, compile=compile), []
    for _ in range(2):
        algo.update(sampler.collect(algo.agent))
        found.append(algo.agent.is_captured)
    assert (found, graphs(algo)) == (expected, [0, 0])


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        (DQN, SerialSampler),
        *(slow(kind, SerialSampler) for kind in (PPO, A2C, R2D1, DDPG, TD3, SAC)),
        slow(PPO, MODES["cpu"]),
    ],
)
def test_resume_is_exact_across_and_after_the_start_of_capture(kind, sampler, monkeypatch):
    monkeypatch.setattr(base, "CAPTURE_AFTER_STEPS", 40)
    train = partial(trained, kind=kind, sampler=sampler)
    assert not any(graphs(train("broken", 1)))
    across, after = (train("broken", iterations, resume=True) for iterations in (4, 6))
    whole = train("whole", 6)
    assert all(any(graphs(algo)) for algo in (across, after, whole))
    assert torch.equal(weights(after.agent), weights(whole.agent))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*keeps changing")
def test_resume_is_exact_after_capture_has_given_up():
    class Annealed(DQN):
        def loss(self, minibatch):
            loss, stats = super().loss(minibatch)
            return loss / (1 + self.steps), stats

    trained("broken", 8, Annealed, compile=True)
    resumed = trained("broken", 10, Annealed, compile=True, resume=True)
    whole = trained("whole", 10, Annealed, compile=True)
    assert whole.objectives["loss"].captured.obstacle
    assert torch.equal(weights(resumed.agent), weights(whole.agent))
