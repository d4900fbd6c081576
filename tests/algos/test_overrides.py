"""What a user overrides is what runs, with capture on."""

import csv
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from rlkit import A2C, DDPG, DQN, PPO, R2D1, SAC, TD3, ActorCriticAgent, Distribution, Runner, UsageError
from rlkit.errors import RlkitWarning
from tests.capture.pairs import Pair, boxed, graphs, make, parameters

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "method", "head", "share_of_steps"),
    [
        (PPO, "loss", "model.value", 1),
        slow(A2C, "loss", "model.policy", 1),
        slow(DQN, "loss", "actions", 1),
        slow(R2D1, "loss", "actions", 1),
        slow(DDPG, "critic_loss", "critics.0", 1),
        slow(DDPG, "actor_loss", "policy", 1),
        slow(TD3, "critic_loss", "critics.1", 1),
        slow(TD3, "actor_loss", "policy", 0.5),
        slow(SAC, "critic_loss", "critics", 1),
        slow(SAC, "actor_loss", "policy", 1),
    ],
)
def test_a_loss_moves_the_weights_by_hand_follows_its_state_and_is_logged(kind, method, head, share_of_steps):
    def loss(self, minibatch):
        own, stats = getattr(kind, method)(self, minibatch)
        total = sum(each.sum() for each in part.parameters())
        return 0 * own + self.pull * total, stats | {"pull": self.pull, "rows": minibatch.weight.numel()}

    plain = {"optimizer": torch.optim.SGD, "lr": 0.01, "max_grad_norm": math.inf}
    sampler, algo = make(type("Pulling", (kind,), {method: loss}), compile=True, **plain)
    part, runner = algo.agent.get_submodule(head), Runner(sampler, algo.agent, algo, "run", quiet=True)
    for iterations, algo.pull in [(2, 1.0), (3, -3.0)]:
        before, updates = parameters(part), algo.updates
        runner.train(iterations=iterations)
        steps = algo.updates * share_of_steps // 1 - updates * share_of_steps // 1
        assert steps
        torch.testing.assert_close(parameters(part), before - steps * 0.01 * algo.pull)
    assert algo.objectives[method].captured.graphs == (0 if kind is R2D1 else 2)
    *_, first, second = csv.DictReader(Path("run/progress.csv").read_text().splitlines())
    assert [float(row["pull"]) for row in (first, second)] == [1, -3]
    assert float(second["rows"]) == (32 if kind is A2C else 16)


@pytest.mark.parametrize("kind", [slow(PPO), slow(A2C), DQN, slow(R2D1), slow(DDPG), slow(TD3), slow(SAC)])
def test_encode_is_obeyed_in_acting_and_learning(kind):
    class Scaling(kind.Agent):
        factor = 1.0

        def encode(self, observation, *rest):
            return super().encode([self.factor * observation[0]], *rest)

    pair, (_, stock) = Pair(kind, agent={"kind": Scaling}), make(kind)
    pair.assert_alike(updates=2, beside=stock)
    torch.testing.assert_close(parameters(pair.eager.agent), parameters(stock.agent))
    for algo in pair:
        algo.agent.factor = -5.0
    pair.assert_alike(beside=stock)
    assert not torch.allclose(parameters(pair.captured.agent), parameters(stock.agent), atol=1e-4)
    assert set(graphs(pair.captured)) == ({0, 2} if kind is R2D1 else {2})


class Logistic(Distribution):
    """With a weight, a noise and some Python state of its own."""

    size = noise_size = 2

    def __init__(self):
        super().__init__()
        self.log_scale, self.center = nn.Parameter(torch.zeros(2)), 2.0

    def noise(self, generator, rows):
        return generator.logistic(size=(rows, 2))

    def greedy(self, outputs, mask):
        return self.center + outputs

    def sample(self, outputs, mask, noise):
        return self.greedy(outputs, mask) + self.log_scale.exp() * noise

    def score(self, outputs, mask, action):
        z = (action - self.greedy(outputs, mask)) / self.log_scale.exp()
        log_prob = -(z + 2 * nn.functional.softplus(-z) + self.log_scale).sum(1)
        return log_prob, (self.log_scale + 2).sum().expand_as(log_prob)


class LogisticAgent(ActorCriticAgent):
    def make_distribution(self):
        return Logistic()


@pytest.mark.parametrize("kind", [PPO, slow(A2C)])
def test_a_users_distribution_acts_learns_and_is_logged(kind):
    pair = Pair(kind, boxed, {"kind": LogisticAgent})
    assert pair.assert_alike()["entropy"] == pytest.approx(4, abs=0.01)
    assert pair.captured.agent.distribution.log_scale.all()
    for algo in pair:
        algo.agent.distribution.center = 100.0
    pair.assert_alike()
    assert graphs(pair.captured) == [2, 2]
    batch = pair.sampler.collect(pair.captured.agent)
    assert np.median(batch.action[batch.valid]) == pytest.approx(100, abs=1)


def test_a_weight_that_would_never_learn_is_named_once_but_an_input_with_a_gradient_is_not():
    class Penalized(PPO):
        scale = 1.0

        def loss(self, minibatch):
            observation = minibatch.observation.clone().requires_grad_()
            value = self.agent(observation, minibatch.mask)[1]
            (slope,) = torch.autograd.grad(value.sum(), observation, create_graph=True)
            return self.scale * slope.square().mean(), {}

    sampler, algo = make(Penalized)
    algo.update(batch := sampler.collect(algo.agent))
    Penalized.scale = nn.Parameter(torch.ones(()))
    with pytest.warns(RlkitWarning, match="1 weight tensors? outside the agent") as notices:
        Penalized(algo.agent).update(batch)
    assert len(notices) == 1


@pytest.mark.parametrize("kind", [PPO, DQN])
@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda minibatch: minibatch.weight.mean(), UsageError, "scalar tensor and a dict"),
        (lambda minibatch: (minibatch.weight, {}), UsageError, "scalar tensor and a dict"),
        (lambda minibatch: minibatch.rewards, AttributeError, r"no 'rewards'\. It has .*reward"),
    ],
)
def test_a_mistake_in_a_loss_is_explained(kind, loss, error, message):
    sampler, algo = make(type("Mistaken", (kind,), {"loss": staticmethod(loss)}))
    with pytest.raises(error, match=message):
        algo.update(sampler.collect(algo.agent))


@pytest.mark.parametrize(
    ("kind", "method", "settings", "name"),
    [
        (PPO, "loss", {"target_kl": 1}, "approx_kl"),
        (DQN, "loss", {"prioritized": True}, "priority"),
        (SAC, "actor_loss", {}, "entropy"),
    ],
)
def test_a_statistic_that_the_algorithm_needs_is_asked_for(kind, method, settings, name):
    def loss(self, minibatch):
        return getattr(kind, method)(self, minibatch)[0], {}

    sampler, algo = make(type("Silent", (kind,), {method: loss}), **settings)
    with pytest.raises(UsageError, match=f"'{name}'"):
        algo.update(sampler.collect(algo.agent))
