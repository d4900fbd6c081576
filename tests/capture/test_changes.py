"""A change to the agent in mid-run takes effect by the next update, in workers too."""

import copy
import dataclasses
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from rlkit import DQN, PPO, SAC, ActorCriticAgent, NonFiniteError, SerialSampler
from rlkit.errors import RlkitWarning
from tests.capture.pairs import Pair, graphs, make, parameters
from tests.conftest import MODES
from tests.toys import Masked, Sampled

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
slow = partial(pytest.param, marks=pytest.mark.slow)
ENCODER = {"encoder": lambda _: nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU())}


def attribute(algo):
    algo.agent.encoder[1].negative_slope = -3.0


def swapped_layer(algo):
    torch.manual_seed(0)
    algo.agent.encoder[0] = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4))


def hook(algo):
    algo.agent.encoder[0].register_forward_hook(lambda _, __, output: -2 * output)


def frozen_weight(algo):
    algo.agent.encoder.requires_grad_(False)


def new_data(algo):
    algo.agent.encoder[0].weight.data = -2 * algo.agent.encoder[0].weight.data


CHANGES = [attribute, swapped_layer, hook, frozen_weight, new_data]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [slow(PPO), slow(DQN), slow(SAC)])
def test_a_change_reaches_acting_and_learning(kind, change):
    pair = Pair(kind, agent=ENCODER)
    pair.assert_alike()
    for algo in pair:
        change(algo)
    pair.assert_alike(updates=2)
    assert all(graphs(pair.captured))


def test_a_weight_that_is_frozen_stays_and_learns_again_once_it_is_thawed():
    sampler, algo = make(DQN, agent=ENCODER, compile=True)
    batch, moved = sampler.collect(make(DQN)[1].agent), []
    for learns in (True, False, True):
        before = parameters(algo.agent.encoder.requires_grad_(learns))
        algo.update(batch)
        moved.append(not torch.equal(parameters(algo.agent.encoder), before))
    assert (moved, graphs(algo)[0]) == ([True, False, True], 2)


@pytest.mark.parametrize("change", [attribute, hook])
def test_a_change_reaches_the_target_network(change):
    sampler, algo = make(DQN, agent=ENCODER, target_every=1)
    algo.update(sampler.collect(algo.agent))
    change(algo)
    algo.update(sampler.collect(algo.agent))
    observation = torch.rand(9, 3)
    torch.testing.assert_close(algo.target(observation)[0], algo.agent(observation)[0])


class Preferring(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self.scale = action, nn.Parameter(torch.tensor(99.0))

    def forward(self, x):
        chosen = torch.arange(3) == self.action
        return 0 * x + self.scale * chosen, x[:, 0]


@pytest.mark.parametrize("mode", [mode if mode == "cpu" else slow(mode) for mode in MODES])
def test_a_change_reaches_whoever_acts(mode):
    def actions():
        for _ in range(1 + mode.startswith("async")):  # which is one batch ahead
            batch = sampler.collect(agent)
        return set(batch.action[batch.valid].tolist())

    with MODES[mode](Sampled, 2, 8, seed=0, **{} if mode == "serial" else {"workers": 1}) as sampler:
        agent = ActorCriticAgent(sampler.spec, model=Preferring(0))
        PPO(agent, compile=True)
        found = [actions()]
        agent.model.action = 1
        found.append(actions())
        agent.model = Preferring(2)
        found.append(actions())
        agent.model.register_forward_hook(lambda _, __, outputs: (outputs[0].flip(1), outputs[1]))
        found.append(actions())
    assert found == [{0}, {1}, {2}, {0}]
    assert agent.acting.graphs == (4 if mode in ("serial", "gpu") else 0)


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda algo: pickle.loads(pickle.dumps(algo))])
def test_a_copy_has_graphs_and_weights_of_its_own(copied):
    pair = Pair(DQN)
    pair.assert_alike()
    original, pair.captured = pair.captured, copied(pair.captured)
    before = parameters(original.agent)
    pair.assert_alike(updates=2)
    assert torch.equal(parameters(original.agent), before)
    assert graphs(original) == graphs(pair.captured) == [1, 1]


@pytest.mark.slow
def test_two_agents_in_turn_keep_apart():
    pairs = [Pair(PPO, agent={"seed": seed}) for seed in (0, 1)]
    for pair in 2 * pairs:
        pair.assert_alike()
    assert [graphs(pair.captured) for pair in pairs] == [[1, 1], [1, 1]]


@pytest.mark.slow
def test_another_batch_size_and_another_setting():
    pair = Pair(PPO)
    pair.assert_alike()
    pair.sampler = SerialSampler(Masked, 3, 7, seed=1)
    pair.assert_alike()
    for algo in pair:
        algo.settings = dataclasses.replace(algo.settings, value_coef=9.0)
    pair.assert_alike()
    assert graphs(pair.captured) == [3, 2]


@pytest.mark.slow
def test_a_nan_is_an_error_in_acting_and_in_learning_and_spares_the_weights():
    sampler, algo = make(PPO, compile=True, normalize_rewards=False)
    algo.update(batch := sampler.collect(algo.agent))
    batch.reward[:], before = 3e38, parameters(algo.agent)
    with pytest.raises(NonFiniteError, match="value_loss"):
        algo.update(batch)
    assert torch.equal(parameters(algo.agent), before)
    algo.agent.model.policy.layers[0].bias.data[0] = torch.nan
    with pytest.raises(NonFiniteError, match="logit"):
        sampler.collect(algo.agent)
    assert graphs(algo) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(4)], ids=["dropout", "batch-norm"])
def test_layers_that_train_are_left_to_torch_with_one_notice(layer):
    pair = Pair(DQN, agent={"encoder": lambda _: nn.Sequential(nn.Linear(3, 4, bias=False), layer())})
    with pytest.warns(RlkitWarning, match="DQN.loss runs eagerly") as notices:
        pair.assert_alike(updates=3)
    assert (len(notices), graphs(pair.captured)) == (1, [0, 1])
