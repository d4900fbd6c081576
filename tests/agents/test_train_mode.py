"""Dropout and batch norm in a user's module, and torch's default dtype."""

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.algos import ALGORITHMS
from tests.toys import weights

OFF_POLICY = ["dqn", "r2d1", "td3", "sac"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def make(name, layer=None, device="cpu", **options):
    kind = ALGORITHMS[name]
    env = "Pendulum-v1" if kind.Agent is rlkit.ActorQAgent else "CartPole-v1"
    sampler = rlkit.SerialSampler(env, 2, 16, seed=0)
    size = sampler.spec.observation_space.shape[0]
    if layer is not None:
        options["encoder"] = lambda _: nn.Sequential(nn.Linear(size, 4), layer())
    options |= {"recurrent": "gru"} if name == "r2d1" else {}
    agent = kind.Agent(sampler.spec, seed=0, hidden=[8], device=device, **options)
    replay = {"replay_size": 999, "learning_starts": 16, "minibatch_size": 32, "replay_ratio": 2}
    return sampler, agent, kind(agent, **replay if hasattr(kind.Settings, "replay_size") else {})


def trained(*args, **options):
    sampler, agent, algo = make(*args, **options)
    for _ in range(3):
        algo.update(sampler.collect(agent))
    assert algo.updates
    return algo


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OFF_POLICY)
def test_dropout_acts_in_gradient_steps_alone_and_follows_the_seed(name, device):
    state = torch.get_rng_state()
    none, once, again = (trained(name, lambda p=p: nn.Dropout(p), device).agent for p in (0, 0.5, 0.5))
    torch.testing.assert_close(weights(once), weights(again), rtol=0, atol=0 if device == "cpu" else 1e-5)
    assert not torch.allclose(weights(once), weights(none), rtol=0, atol=1e-4)
    assert not once.encoder[1].training
    assert torch.equal(state, torch.get_rng_state())


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", [nn.Dropout, Functional])
@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_on_policy_algos_refuse_dropout_unless_it_is_off(name, layer, device):
    with pytest.raises(rlkit.UsageError, match="has dropout"):
        make(name, layer, device)
    trained(name, lambda: layer().eval(), device)
    trained(name, lambda: nn.Sequential(nn.Linear(4, 4), layer()).requires_grad_(False), device)


@pytest.mark.parametrize("device", DEVICES)
def test_under_ppo_batch_norm_follows_the_batch_after_the_update(device):
    sampler, agent, _ = make("ppo", lambda: nn.BatchNorm1d(4, momentum=0.25), device)
    batch = sampler.collect(agent)
    stats = rlkit.PPO(agent, lr=0).update(batch)
    inputs = agent.encoder[0](torch.from_numpy(batch.observation[:-1][batch.valid]).to(device))
    torch.testing.assert_close(agent.encoder[1].running_mean, 0.25 * inputs.mean(0))
    assert stats["approx_kl"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_batch_norm_learns_from_a_replay_unless_it_is_frozen(name):
    algo = trained(name, lambda: nn.BatchNorm1d(4))
    assert algo.agent.encoder[1].running_mean.abs().min() > 0
    if name == "sac":  # whose target moves at every step
        assert torch.equal(algo.target.encoder[1].running_mean, algo.agent.encoder[1].running_mean)
    for frozen in (nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4).requires_grad_(False)):
        assert not trained(name, lambda frozen=frozen: frozen).agent.encoder[1].running_mean.any()


class Reading(nn.LSTM):
    """Takes the features as a sequence."""

    def __init__(self, dropout=0.0):
        super().__init__(1, 4, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


ON_ALL = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.stand_in])]


@pytest.mark.parametrize("device", ON_ALL)
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("ppo", Reading),
        ("ppo", lambda: Reading(0.5).eval()),
        ("sac", lambda: Reading(0.5).requires_grad_(False)),
    ],
)
def test_a_gradient_passes_through_a_users_rnn_and_its_dropout_stays_off(name, layer, device):
    untrained, agent = make(name, layer, device)[1], trained(name, layer, device).agent
    assert not torch.equal(agent.encoder[0].weight, untrained.encoder[0].weight)
    features = torch.ones(8, 4, device=device)
    with agent.training_layers(seed=0):
        assert torch.equal(agent.encoder[1](features), agent.encoder[1](features))


@pytest.mark.parametrize("device", ON_ALL)
def test_an_rnns_dropout_acts_in_gradient_steps_alone_and_ppo_refuses_it(device):
    agent, features = trained("dqn", lambda: Reading(0.5), device).agent, torch.ones(8, 4, device=device)
    with agent.training_layers(seed=0):
        assert not torch.equal(agent.encoder[1](features), agent.encoder[1](features))
    assert torch.equal(agent.encoder[1](features), agent.encoder[1](features))
    with pytest.raises(rlkit.UsageError, match="has dropout"):
        make("ppo", lambda: Reading(0.5), device)


def test_an_rnn_with_a_dropout_of_its_own_still_acts_without():
    class Dropping(Reading):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.5, self.training)

    layer, features = make("dqn", Dropping)[1].encoder[1], torch.ones(8, 4)
    assert torch.equal(layer(features), layer(features))


def test_batch_norm_without_statistics_is_refused():
    with pytest.raises(rlkit.UsageError, match=r"encoder\.1 keeps no statistics"):
        make("dqn", lambda: nn.BatchNorm1d(4, track_running_stats=False))


@pytest.mark.parametrize("layer", [None, nn.Tanh])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_float64_as_torchs_default_changes_nothing(name, layer):
    expected = weights(trained(name, layer).agent)
    torch.set_default_dtype(torch.float64)
    try:
        agent = trained(name, layer).agent
        assert np.isfinite(rlkit.Policy(agent).act(agent.spec.observation_space.sample().clip(-1, 1))).all()
        assert torch.get_default_dtype() == torch.float64
        own = type(agent)(agent.spec, encoder=nn.Linear(agent.spec.observation_space.shape[0], 2))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(weights(agent), expected)
    assert own.encoder.weight.dtype == torch.float32
