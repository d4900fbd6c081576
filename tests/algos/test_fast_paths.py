"""Each fast path against the plain one, but for capture. `make cuda` runs those that need a GPU."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete

from rlkit import PPO, ActorCriticAgent, Runner, load_policy
from rlkit.buffers import to_device
from rlkit.buffers.allocation import _block_under
from rlkit.models.layers import Mlp
from rlkit.samplers.workers import AgentCopy
from tests.agents.test_actor_critic import Own
from tests.toys import NESTED, Masked, Sampled, arrays_of, first_batch, parts, weights

IMAGE = Box(0, 255, (3, 36, 40), np.uint8)
ENVS = {
    "masked": lambda: Masked("info", MultiDiscrete([2, 3, 2], start=[0, 4, 1])),
    "mixed": lambda: Sampled(Dict(image=IMAGE, rest=NESTED), Box(0, 5, (2,))),
}
OWN = {"model": lambda spec: Own(n_actions=7)}


def assert_learns_alike(env, agent=None, fast_agent=None, fast_algo=None, tolerance=1e-3):
    settings = {"minibatch_size": 24, "epochs": 2, "lr": 1e-4}
    sampler, plain, plain_algo = parts(env, agent=agent, algo=settings)
    _, fast, fast_algo = parts(
        env, agent=(agent or {}) | (fast_agent or {}), algo=settings | (fast_algo or {})
    )
    start = torch.nn.utils.parameters_to_vector(plain.parameters()).detach()
    for _ in range(2):
        batch = sampler.collect(plain)
        ours, theirs = fast_algo.update(batch), plain_algo.update(batch)
        for name in ("value_loss", "entropy", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=tolerance)
    assert bool(fast_algo.objectives["loss"].captured.graphs) == bool(fast_algo.settings.compile)
    moves = [torch.nn.utils.parameters_to_vector(agent.parameters()).cpu() - start for agent in (plain, fast)]
    assert torch.cosine_similarity(*moves, dim=0) > 1 - 4 * tolerance


@pytest.fixture
def onednn_on_any_cpu(monkeypatch):
    monkeypatch.setattr("rlkit.models.layers._ONEDNN_IS_FASTER", torch.backends.mkldnn.is_available())


@pytest.mark.usefixtures("onednn_on_any_cpu")
def test_channels_last_and_onednn_equal_plain_layers():
    agent = parts(lambda: Sampled(IMAGE), algo={"normalize_observations": False})[1]
    cnn, images = agent.features.cnns[0], torch.randint(256, (5, *IMAGE.shape), dtype=torch.uint8)
    prepared = agent.inputs[0](images)
    assert prepared.is_contiguous(memory_format=torch.channels_last)
    fast, plain = cnn(prepared), cnn.dense(cnn.convolutions(images / 255).flatten(1)).relu()
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(features.sum(), list(cnn.parameters())) for features in (fast, plain))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("onednn_on_any_cpu")
def test_large_layers_by_onednn_equal_plain_ones():
    mlp, x = Mlp(3, [], [200, 150, 2], "relu", None), torch.randn(100, 3)
    gradients = []
    for outputs in (mlp(x, None), mlp.layers[2](mlp.layers[1](mlp.layers[0](x).relu()).relu())):
        gradients.append([outputs, *torch.autograd.grad(outputs.sum(), list(mlp.parameters()))])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_users_encoder_gets_contiguous_images():
    class Viewing(torch.nn.Module):
        def forward(self, images):
            return images.view(len(images), -1)[:, :3]

    assert first_batch(lambda: Sampled(IMAGE), agent={"encoder": Viewing()}).steps


@pytest.mark.parametrize(("env", "agent"), [("masked", {}), ("masked", OWN), ("mixed", {})])
def test_bfloat16(env, agent):
    assert_learns_alike(ENVS[env], agent, {"bfloat16": True}, tolerance=0.05)


def test_bfloat16_is_really_used_but_not_for_the_outputs():
    agent, seen = parts(Sampled, agent={"bfloat16": True})[1], []
    for layer in agent.model.value.layers:
        layer.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    agent([torch.zeros(1, 3)])
    assert seen == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("env", ENVS)
def test_the_minibatch_loop_never_reads_from_the_device(env):
    """A meta tensor has no values, so reading one raises, as does mixing in one from the CPU."""
    sampler, agent, _ = parts(ENVS[env])
    batch, algo = sampler.collect(agent), PPO(copy.deepcopy(agent).to("meta"), minibatch_size=24, epochs=4)
    algo.rollout.load(batch)
    algo.rollout.add(old_log_prob=batch.reward, advantage=batch.reward, target=batch.reward)
    algo.lr = 1e-3
    algo.objectives["loss"].begin(algo.loss, threads=1)
    algo._optimize()
    assert algo.updates == 4 * 3


def test_workers_are_sent_an_agent_again_once_it_has_moved():
    shared = AgentCopy(agent := parts(Sampled)[1], shared=True)
    assert shared.fits(agent)
    assert not shared.fits(agent.to("meta"))


def test_no_float64_leaves_the_cpu():
    assert to_device(np.zeros(2), torch.device("meta")).dtype == torch.float32
    assert to_device(np.zeros(2, np.uint8), torch.device("meta")).dtype == torch.uint8
    agent = parts(lambda: Sampled(NESTED, Box(0, 1, (2,), np.float64)))[1]
    assert torch.float64 not in {tensor.dtype for tensor in (*agent.parameters(), *agent.buffers())}


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("env", "agent"), [("masked", {}), ("masked", OWN), ("mixed", {})])
def test_cuda_learns_as_the_cpu_does(env, agent, graphs):
    assert_learns_alike(ENVS[env], agent, {"device": "cuda"}, {"compile": graphs}, tolerance=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_cuda_acts_as_the_cpu_does(make_sampler, graphs):
    sampler = make_sampler(ENVS["mixed"], 4, 16)
    agent = ActorCriticAgent(sampler.spec, seed=0, device="cuda")
    PPO(agent, compile=graphs)
    batch = sampler.collect(agent)
    assert bool(agent.acting.graphs) == (graphs and sampler.mode in ("serial", "gpu"))
    for ours, theirs in zip(arrays_of(batch), arrays_of(first_batch(ENVS["mixed"])), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-2)
    assert bool(_block_under(batch.reward)) == torch.from_numpy(batch.reward).is_pinned()


@pytest.mark.cuda
def test_a_run_that_moves_to_cuda_loads_on_the_cpu(make_sampler):
    sampler = make_sampler(ENVS["mixed"])
    agent = ActorCriticAgent(sampler.spec)
    runner = Runner(sampler, agent, PPO(agent, compile=True), "run")
    runner.train(iterations=1)
    agent.to("cuda")
    runner.train(iterations=4)
    assert torch.equal(weights(load_policy("run").agent), weights(agent).cpu())
