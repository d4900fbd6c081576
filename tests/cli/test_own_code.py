"""A user's algorithm, agent, encoder, model and env factory, by name, through every command."""

import json
import sys
from pathlib import Path

import pytest
import torch

import rlkit as api
from rlkit.runners.run_paths import recorded_settings
from tests.toys import run, weights

MODULE = """
import functools, pathlib
import gymnasium, rlkit
from gymnasium.envs.classic_control import CartPoleEnv
from torch import nn

pathlib.Path("imported").touch()

class Counted(rlkit.PPO):
    def update(self, batch):
        return super().update(batch) | {"own_figure": 1.0}

class MyAgent(rlkit.ActorCriticAgent): ...

def make(spec, width=5):
    return nn.Linear(spec.observation_space.shape[0], width)

wider = functools.partial(make, width=7)

class Whole(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, observation):
        outputs = self.layer(observation)
        return outputs[:, :2], outputs[:, 2]

def make_env(length=3):
    return gymnasium.make("CartPole-v1", max_episode_steps=length)

def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)

class Brief(CartPoleEnv):
    def step(self, action):
        observation, *_ = super().step(action)
        self.count += 1
        return observation, 1.0, self.count == 4, False, {}

    def reset(self, **options):
        self.count = 0
        return super().reset(**options)

class CartPole(Brief): ...

if "Brief-v0" not in gymnasium.registry:
    gymnasium.register("Brief-v0", "mine:Brief", max_episode_steps=2)
"""
SHORT = "--n-envs 2 --horizon 8 --seed 0"


@pytest.fixture(autouse=True)
def become(users_of):
    return users_of("mine", MODULE, first="owner")


@pytest.fixture
def ok(rlkit):
    def call(line):
        code, out, errors = rlkit(line)
        assert code == 0, (line, errors)
        return out

    return call


def returns(ok, words):
    return json.loads(ok(f"eval {words} --episodes 1 --json"))["returns"]


def test_a_run_of_own_code_needs_no_more_flags(rlkit, ok, become, tmp_path):
    agent = "--agent-class mine:MyAgent --encoder mine:wider"
    own = f"mine:Counted {agent} --env mine:make_env --env-args length=4 {SHORT} --algo.lr 1e-3"
    ok(f"train {own} --steps 32 --run-dir unbroken")
    ok(f"train {own} --steps 16 --run-dir run")
    assert run([sys.executable, "-m", "rlkit", "resume", "run", "--steps", "32"], tmp_path).returncode == 0
    assert torch.equal(weights(api.load_policy("run").agent), weights(api.load_policy("unbroken").agent))
    assert "own_figure" in Path("run/progress.csv").read_text()
    assert returns(ok, "run --workers 1") == [4]

    commands = (
        "eval run --episodes 1",
        "compare run random --episodes 2",
        "play run --out run.gif",
        "export run",
        "record run --episodes 2 --out demos",
        f"train ppo --env CartPole-v1 {SHORT} --seed 1 --steps 1 --init run --run-dir next",
        "train --config run/config.toml --run-dir again",
    )
    become("stranger")
    for command in (*commands, "resume run"):
        code, _, errors = rlkit(command)
        assert (code, "--trust-code" in errors) == (2, True), command
    with pytest.raises(api.UsageError, match=r"encoder = 'mine:wider', agent_class = 'mine:MyAgent'"):
        api.load_policy("run")
    assert not Path("imported").exists()
    ok(f"{commands[-2]}-trusted --trust-code")

    for command in commands:
        become("owner")
        ok(command)
    ok(f"clone demos --out cloned --epochs 1 {agent} --agent.hidden 6")
    assert returns(ok, "cloned") == [4]
    Path("grid.toml").write_text(
        'algorithm = "mine:Counted"\nenv = "mine:make_env"\ninit = "cloned"\nsteps = 1\nhorizon = 4\n'
        "[sweep]\nseeds = [0]\nepisodes = 1"
    )
    assert "seed 0: 3.00" in ok("sweep grid.toml --out grid")
    (result,) = Path("grid").glob("*/result.json")
    result.unlink()  # as if it had been stopped, so that it resumes
    assert "seed 0: 3.00" in ok("sweep grid.toml --out grid")
    for folder in ("next", "again", "cloned", result.parent):
        become("owner")
        loaded = api.load_policy(folder).agent
        assert (type(loaded).__name__, loaded.encoder.out_features) == ("MyAgent", 7)


def test_a_whole_model_goes_by_name_too(ok, become):
    ok(f"train a2c --env mine:make_env --model mine:Whole {SHORT} --steps 1 --run-dir run")
    ok("resume run --more-steps 1")
    ok("record run --episodes 1 --out demos")
    ok("clone demos --out cloned --epochs 1 --model mine:Whole")
    ok(f"train ppo --env CartPole-v1 {SHORT} --steps 1 --init cloned --run-dir next")
    assert recorded_settings("next")["model"] == "mine:Whole"
    whole = sys.modules["mine"].Whole
    become("stranger")
    assert type(api.load_policy("next", model=whole).agent.model) is whole
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("env", "length"), [("mine:Brief", 2), ("mine:Brief()", 4), ("mine:CartPole", 4), ("mine:make_env", 3)]
)
def test_an_id_comes_before_a_class_of_its_name(env, length):
    assert api.evaluate("random", env, 1).lengths == [length]


def test_a_programs_importable_parts_are_recorded(ok, monkeypatch):
    monkeypatch.syspath_prepend(".")
    import mine

    def train(folder, env=mine.Brief, preprocess=mine.doubled, encoder=mine.make):
        sampler = api.SerialSampler(env, 2, 8, preprocess=preprocess)
        agent = api.QAgent(sampler.spec, encoder=encoder)
        api.Runner(sampler, agent, api.DQN(agent, replay_size=99), folder, quiet=True).train(iterations=1)
        return recorded_settings(folder)

    config = train("run")
    assert [config[key] for key in ("env", "preprocess", "encoder")] == [
        "mine:Brief()",
        "mine:doubled",
        "mine:make",
    ]
    ok("resume run --more-steps 1")
    assert returns(ok, "run") == [8]
    assert train("a", env=lambda: mine.Brief())["python_only"] == ["env"]
    assert train("b", preprocess=lambda env: env)["python_only"] == ["env", "preprocess"]
    assert train("c", encoder=torch.nn.Linear(4, 2))["python_only"] == ["encoder"]

    api.train(mine.Counted, "d", env=mine.make_env, model=mine.Whole, steps=1, horizon=4, quiet=True)
    assert returns(ok, "d") == [3]
    with pytest.raises(api.UsageError, match="takes encoder by name"):
        api.train("ppo", env=mine.Brief, encoder=lambda spec: mine.make(spec), steps=1)


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("ppo --env mine:make_evn", "Nor has mine a class or function"),
        ("ppo --env mine:make_env --env-args lenght=1", "unexpected keyword argument 'lenght'"),
        ("ppo --env mine:make", "missing a required argument: 'spec'"),
        ("ppo --env mine:make_env --vectorized", "is no registered id"),
        ("ppo --env CartPole-v1 --encoder torch.nn:Linear", "takes the env's spec alone"),
        ("ppo --env CartPole-v1 --encoder mine.make", "Write it as module:name"),
        ("ppo --env CartPole-v1 --encoder mine:make --model mine:Whole", "Leave out encoder"),
        ("dqn --env CartPole-v1 --model mine:Whole", "Give an encoder"),
    ],
)
def test_a_name_that_does_not_fit_is_refused(rlkit, words, answer):
    code, _, errors = rlkit(f"train {words} --steps 1 --run-dir run")
    assert (code, answer in errors, Path("run").exists()) == (2, True, False), errors
