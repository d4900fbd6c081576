"""Captured acting and learning equal eager torch. `make cuda` runs the cases that need a GPU."""

import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

from rlkit import A2C, DDPG, DQN, PPO, R2D1, SAC, TD3, SerialSampler
from rlkit.errors import RlkitWarning
from tests.agents.test_actor_critic import Own
from tests.capture.pairs import Pair, boxed, graphs, make
from tests.sets.toys import Crowd, PickNeighbour
from tests.toys import NESTED, VECTOR, Masked, Orders, Sampled

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")

GRID = Box(np.array([[0, -3]]), np.array([[4, 1]]), dtype=np.float64)
IMAGE = Box(0, 255, (3, 36, 40), np.uint8)
FED = {"previous_action": True, "previous_reward": True}
PRIORITIZED = {"prioritized": True, "n_step": 3, "normalize_observations": True}
SHARP = {"lr": 3e-3, "clip_range": 0.02, "entropy_coef": 0.3, "value_coef": 0.7}
PICK = {"candidates": "observation", "attention": 1, "embedding_size": 16}
PADS_ITEMS = {"sampler": partial(SerialSampler, max_items=5)}
PADS_GRAPHS = {"sampler": partial(SerialSampler, max_items=5, max_edges=5)}


def encoder(_):
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU())


class Attending(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.embed, self.block = nn.Linear(2, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)

    def forward(self, rows):
        return self.block(self.embed(rows)).mean(1)


def convolving(_):
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.GELU(), nn.MaxPool2d(2), nn.Flatten())


QUICK = {
    "ppo-conditional-masks": (PPO, Orders, {}, SHARP),
    "a2c-encoder": (A2C, Masked, {"encoder": encoder}, {}),
    "dqn-dueling": (DQN, Masked, {"dueling": True}, PRIORITIZED),
    "r2d1": (R2D1, Masked, {"recurrent": "lstm", **FED}, {}),
    "sac": (SAC, boxed, {}, PRIORITIZED),
}
SLOW = {
    "ppo-taxi": (PPO, "Taxi-v4", {}, SHARP),
    "ppo-parts": (PPO, lambda: Masked("info", MultiDiscrete([2, 3, 2], start=[0, 4, 1])), {}, SHARP),
    "ppo-nested": (PPO, lambda: Sampled(NESTED, MultiBinary(3)), {"hidden": (200, 100, 7)}, SHARP),
    "ppo-table": (PPO, lambda: Sampled(Discrete(9)), {"hidden": ()}, SHARP),
    "ppo-linear": (PPO, lambda: Sampled(NESTED), {"hidden": ()}, SHARP),
    "ppo-gaussian": (PPO, lambda: Sampled(VECTOR, Box(0, 5, (2, 2))), {"activation": "relu"}, SHARP),
    "ppo-squashed": (PPO, boxed, {"distribution": "squashed"}, SHARP),
    "ppo-uneven": (PPO, Sampled, {}, {"minibatch_size": 11, "target_kl": 1.0}),
    "ppo-candidates": (PPO, "rlkit_envs:SearchAndClear-v0", {"candidates": "sites"}, {}),
    "ppo-lstm": (PPO, Orders, {"recurrent": "lstm", **FED}, {}),
    "ppo-gru": (PPO, Masked, {"recurrent": "gru"}, {}),
    "ppo-model": (PPO, Masked, {"model": lambda _: Own(n_actions=5)}, {}),
    "ppo-grid": (PPO, lambda: Sampled(Box(0, 1, (6, 7, 2))), {}, {}),
    "ppo-ported": (PPO, Masked, {"value_hidden": [4, 4]}, {"weight_decay": 0.1, "value_clip_range": 0.01}),
    "ppo-tour": (PPO, "rlkit_envs:TravellingSalesman-v0", PICK, {}),
    "ppo-graph": (PPO, PickNeighbour, PICK, PADS_GRAPHS),
    "dqn-sequence": (DQN, Crowd, {}, PADS_ITEMS),
    "dqn-nested": (DQN, lambda: Sampled(NESTED, Discrete(3, start=-1)), {}, {"double": False}),
    "dqn-categorical": (DQN, Masked, {"dueling": True, "categorical": True}, {"value_rescaling": True}),
    "dqn-encoder": (DQN, Masked, {"encoder": encoder}, {"epsilon_spread": 2}),
    "ddpg": (DDPG, boxed, {}, {}),
    "td3": (TD3, lambda: Sampled(NESTED, GRID), {}, PRIORITIZED),
    "sac-encoder": (SAC, boxed, {"encoder": encoder, "activation": "tanh"}, {}),
    "sac-one-row": (SAC, lambda: Sampled(Discrete(4), GRID), {}, {"minibatch_size": 1, "replay_ratio": 0.1}),
}
# onnxruntime lacks some operation of each.
PARTLY_EAGER = {
    "ppo-beta": (PPO, boxed, {"distribution": "beta"}, SHARP),
    "ppo-attention": (PPO, lambda: Sampled(Box(-1, 1, (5, 2))), {"encoder": Attending}, {}),
    "ppo-convolution": (PPO, lambda: Sampled(Box(-1, 1, (2, 4, 4))), {"encoder": convolving}, {}),
}
ON_CUDA_ALONE = {
    "ppo-images": (PPO, lambda: Sampled(Dict(image=IMAGE, rest=NESTED)), {}, {}),
    "dqn-images": (DQN, lambda: Sampled(IMAGE), {}, {}),
    "ppo-bfloat16": (PPO, Masked, {"bfloat16": True}, {}),
}
ON_SETS = "ppo-tour", "ppo-graph", "dqn-sequence"
CASES = QUICK | SLOW | PARTLY_EAGER | ON_CUDA_ALONE


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in QUICK),
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in SLOW),
        *(pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in CASES),
    ],
)
def test_captured_equals_eager_with_one_graph_each(name, device):
    kind, env, agent, settings = CASES[name]
    tolerance = 1e-3 if device == "cpu" else 1e-2
    pair = Pair(kind, env, agent | {"device": device}, tolerance=tolerance, **settings)
    pair.assert_alike(updates=4)
    *learning, acting = graphs(pair.captured)
    assert pair.captured.updates >= 4
    assert (set(learning), acting) == ({0 if "recurrent" in agent else 1}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTLY_EAGER)
def test_what_is_partly_captured_equals_eager(name):
    kind, env, agent, settings = CASES[name]
    with warnings.catch_warnings(action="ignore", category=RlkitWarning):
        (pair := Pair(kind, env, agent, **settings)).assert_alike(updates=2)
    assert pair.captured.agent.acting.graphs or name == "ppo-attention"


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", [*QUICK, "ppo-lstm", "dqn-categorical", "ddpg", "td3", *ON_SETS])
def test_each_algorithm_learns_on_cuda_as_on_the_cpu(name, compile):
    kind, env, agent, settings = CASES[name]
    pair = Pair(kind, env, agent, tolerance=2e-2, **settings)
    pair.captured = make(kind, env, agent | {"device": "cuda"}, compile=compile, **settings)[1]
    pair.assert_alike(updates=3)
    assert bool(pair.captured.agent.acting.graphs) == compile
