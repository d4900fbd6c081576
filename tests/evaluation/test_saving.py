"""`Policy.save`, and what opens the file."""

import zipfile
from pathlib import Path

import gymnasium
import pytest
import torch
from torch import nn

import rlkit
from rlkit import ActorCriticAgent, Policy, UsageError, load_policy, load_weights
from rlkit.cli.main import main
from tests.toys import parts, weights


def encoder(spec):
    return nn.Linear(4, 5)


def unchanged(env):
    return env


class Mine(ActorCriticAgent):
    def __init__(self, spec, **settings):
        super().__init__(spec, **settings)


def test_a_saved_policy_keeps_its_runs_env_and_tags_and_every_command_opens_it(capsys):
    small = {"algo": {"learning_starts": 0, "replay_size": 999}, "agent": {"hidden": [8]}}
    policy = load_policy(rlkit.train("dqn", "run", env="CartPole-v1", steps=32, tags={"v": 2}, **small))
    policy.save("models/a", tags={"release": 1})
    assert zipfile.ZipFile("models/a").namelist() == ["meta.json", "state.safetensors"]
    again = load_policy("models/a", tags={"v": 2, "release": 1})
    assert torch.equal(weights(again.agent), weights(policy.agent))
    assert (again.longest_episode, again.agent.value_units) == (policy.longest_episode, (1, False))
    for line in (
        "eval models/a --episodes 1",
        "compare models/a random --episodes 2",
        "export models/a --outputs value",
        "train dqn --env CartPole-v1 --steps 1 --init models/a --tags v=2 release=1 --algo.replay-size 999",
    ):
        assert main(line.split()) == 0
    assert "observation float32[N, 4], value float32[N]" in capsys.readouterr().out


def test_only_a_saved_policy_is_replaced():
    first, second = (parts("CartPole-v1", agent={"seed": seed})[1] for seed in (0, 1))
    Policy(first).save("model")
    Policy(second).save("model")
    load_weights(first, "model")
    assert torch.equal(weights(first), weights(second))
    assert [path.name for path in Path().iterdir()] == ["model"]
    assert main(["eval", "model", "--env", "CartPole-v1", "--episodes", "1"]) == 0

    Path("notes").write_text("mine")
    Path("folder").mkdir()
    for path in ("notes", "folder"):
        with pytest.raises(UsageError, match="is not a saved policy"):
            Policy(first).save(path)
    assert Path("notes").read_text() == "mine"


def test_damage_is_found():
    content = bytearray(Policy(parts("CartPole-v1")[1]).save("model").read_bytes())
    content[len(content) // 2] ^= 1
    Path("flipped").write_bytes(content)
    Path("cut").write_bytes(content[:-99])
    for path, message in (("flipped", "damaged"), ("cut", "nor a saved policy")):
        with pytest.raises(UsageError, match=message):
            load_policy(path)


def test_code_is_recorded_and_saving_again_gains_no_trust(monkeypatch, tmp_path):
    spec = rlkit.SerialSampler("CartPole-v1", 1, preprocess=f"{__name__}:unchanged").spec
    Policy(Mine(spec, encoder=encoder, activation=nn.GELU)).save("model")
    agent = load_policy("model").agent
    assert (type(agent), agent.settings.activation) == (Mine, "gelu")
    assert agent.spec.preprocess == spec.preprocess

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    load_policy("model", trust_code=True).save("copy")
    with pytest.raises(UsageError, match="--trust-code"):
        load_policy("copy")
    assert load_policy("copy", trust_code=True).spec.preprocess == spec.preprocess


def test_values_are_refused_if_a_wrapper_was_normalising_the_rewards():
    preprocess = gymnasium.wrappers.NormalizeReward
    run = rlkit.train("ppo", env="CartPole-v1", preprocess=preprocess, horizon=4, iterations=1, quiet=True)
    with pytest.raises(rlkit.UsageError, match="no fixed unit"):
        rlkit.load_policy(run).values([[0, 0, 0, 0]])
