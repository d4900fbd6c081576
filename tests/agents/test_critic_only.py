import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from rlkit import PPO, ActorCriticAgent, Policy, Runner, UsageError, evaluate, load_policy, load_weights
from rlkit.adapters import EnvSpec, spaces
from rlkit.buffers.tree import tensors_in
from rlkit.capture.onnx_runtime import import_onnxruntime
from rlkit.cli.main import main
from rlkit.evaluation import export_onnx

IMAGE = Box(0, 255, (1, 36, 36), np.uint8)
SECRETS = {"a_secret": Box(-1, 1, (2,)), "m_secret": Dict(level=Discrete(3), view=IMAGE)}
SEEN = {"items": Box(-1, 1, (4, 3)), "place": Discrete(5)}


class Encoder(nn.Module):
    def __init__(self, spec):
        super().__init__()
        assert list(spec.observation_space) == list(SEEN)
        self.layer = nn.Linear(12, 8)

    def forward(self, observation):
        assert list(observation) == list(SEEN)
        return self.layer(observation["items"].flatten(1))


class Lottery(gymnasium.Env):
    """One step. It pays 1 for naming the cue, and a prize of -1 or 1 that only the critic can see."""

    def __init__(self, shipped=False):
        prize = {} if shipped else {"critic": Box(-1, 1, (1,))}
        self.observation_space, self.action_space = Dict({**prize, "policy": Discrete(2)}), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.prize = self.np_random.integers(2), self.np_random.choice([-1.0, 1.0])
        both = {"critic": np.float32([self.prize]), "policy": self.cue}
        self.seen = {key: both[key] for key in self.observation_space}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.cue) + self.prize, True, False, {}


def sampled(space, rows):
    each = [
        torch.tensor(np.array([leaf.sample() for _ in range(rows)])) for leaf in spaces.leaf_spaces(space)
    ]
    return spaces.nest(space, iter(each))


@pytest.mark.parametrize(
    ("options", "further"),
    [
        ({}, {}),
        ({}, {"camera": IMAGE}),
        ({"recurrent": "lstm"}, {}),
        ({"candidates": "items"}, {}),
        ({"encoder": Encoder, "recurrent": "gru"}, {}),
    ],
)
def test_each_secret_reaches_the_value_and_nothing_else(options, further):
    space = Dict(SECRETS | SEEN | further, seed=0)
    agent = ActorCriticAgent(
        EnvSpec(space, Discrete(4)), critic_only=list(SECRETS), cnn="small", seed=0, **options
    )
    past = agent.past_of(torch.ones(16, agent.state_size) if agent.state_size else None)
    seen, other = sampled(space, 16), sampled(space, 16)
    outputs, value, hidden = agent(seen, None, past)
    changes = [{"m_secret": seen["m_secret"] | {key: other["m_secret"][key]}} for key in ("level", "view")]
    for change in ({"a_secret": other["a_secret"]}, *changes):
        found = agent(seen | change, None, past)
        torch.testing.assert_close((found[0], found[2]), (outputs, hidden), atol=0, rtol=0)
        assert not torch.equal(found[1], value)

    for layer in (agent.inputs[0], agent.model.critic_features, agent.model.value):
        layer.register_forward_pre_hook(lambda *_: pytest.fail("Acting computed on a secret."))
    assert torch.equal(agent.act(tensors_in(seen), None, None, past)[1], outputs)
    Policy(agent).act({key: part.sample() for key, part in (SEEN | further).items()})


def test_discrete_secrets_have_rows_of_their_own():
    space = Dict(critic=Discrete(3), policy=Discrete(3))
    agent = ActorCriticAgent(EnvSpec(space, Discrete(2)), critic_only=["critic"])
    agent({"critic": torch.tensor([1]), "policy": torch.tensor([0])})[1].sum().backward()
    assert agent.model.value.table.grad.any(1).tolist() == [True, False, False, False, True, False]


def test_the_critic_learns_from_its_key_and_the_policy_ships_without_it():
    size = "--n-envs 8 --horizon 32 --steps 4096 --seed 0"
    assert not main(
        f"train ppo --env {__name__}:Lottery --agent.critic-only critic {size} --run-dir run".split()
    )
    policy = load_policy("run")
    assert policy.agent.settings.critic_only == ("critic",)
    lost, won = policy.agent({"critic": torch.tensor([[-1.0], [1.0]]), "policy": torch.tensor([0, 0])})[1]
    assert won > lost + 1
    assert [policy.act({"policy": cue}) for cue in (0, 1)] == [0, 1]
    results = [evaluate(policy, Lottery, 20, env_args={"shipped": shipped}) for shipped in (False, True)]
    assert results[0] == results[1]
    assert set(results[0].returns) == {0, 2}

    assert list(export_onnx(policy, "policy.onnx")) == ["observation.policy", "action", "probabilities"]
    session = import_onnxruntime().InferenceSession("policy.onnx")
    assert session.run(None, {"observation.policy": np.array([1, 0])})[0].tolist() == [1, 0]

    assert not main(["resume", "run", "--steps", "4352"])
    with pytest.raises(UsageError, match="do not fit"):
        load_weights(ActorCriticAgent(policy.agent.spec), "run")
    with pytest.raises(UsageError, match="another kind of env"):
        evaluate(policy, "FrozenLake-v1", 1)


def test_a_recurrent_agent_trains_with_it_in_every_mode(make_sampler):
    sampler = make_sampler(Lottery)
    agent = ActorCriticAgent(sampler.spec, critic_only=["critic"], recurrent="gru")
    Runner(sampler, agent, PPO(agent), quiet=True).train(iterations=2)
    assert agent.inputs[0].count > 0  # the critic's inputs are normalised as any others


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (Dict(SEEN), {"critic_only": ["plaice"]}, "Did you mean 'place'"),
        (Dict(SEEN), {"critic_only": ["place", "items"]}, "every key"),
        (Dict(SEEN), {"critic_only": "place"}, r"must be a list, such as \['place'\]"),
        (Dict(SEEN), {"critic_only": ["place"], "model": nn.Identity()}, "whole network"),
        (Dict(SEEN), {"critic_only": ["items"], "candidates": "items"}, "must see its candidates"),
        (Discrete(3), {"critic_only": ["critic"]}, "keys of a Dict observation"),
    ],
)
def test_what_cannot_work_is_refused(space, options, message):
    with pytest.raises(UsageError, match=message):
        ActorCriticAgent(EnvSpec(space, Discrete(4)), **options)
