"""Every algorithm in every mode, and through everything that takes a run."""

import json
from pathlib import Path

import pytest
from gymnasium.spaces import Box

import rlkit
from rlkit.algos import ALGORITHMS
from rlkit.cli.main import main
from rlkit.config.tables import presets, resolve
from tests.algos.test_off_policy import SMALL
from tests.toys import Masked, Orders, Sampled, weights

CONTINUOUS = ("ddpg", "td3", "sac")
FAMILIES = {"discrete": ("ppo", "a2c", "dqn", "r2d1"), "box": CONTINUOUS}


@pytest.mark.parametrize("names", FAMILIES.values(), ids=FAMILIES)
def test_every_algorithm_learns_in_every_mode_at_its_replay_ratio(make_sampler, names):
    sampler = make_sampler((lambda: Sampled(action_space=Box(0, 1, (2,)))) if names is CONTINUOUS else Masked)
    for name in names:
        kind, is_on_policy = ALGORITHMS[name], name in ("ppo", "a2c")
        memory = {"recurrent": "lstm"} if name in ("ppo", "r2d1") else {}
        agent = kind.Agent(sampler.spec, seed=0, hidden=[8], **memory)
        if sampler.mode == "async" or sampler.settings.overlap:
            sampler.collect(agent)  # which the agent before this one gathered
        algo, before = kind(agent, **{} if is_on_policy else SMALL), weights(agent)
        for _ in range(5):
            algo.update(sampler.collect(agent))
        assert (weights(agent) != before).float().mean() > 0.1
        assert is_on_policy or algo.updates == (algo.steps - 16) * 2 // 16


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_trains_resumes_and_evaluates_from_the_command_line(name, capsys):
    env = "Pendulum-v1" if name in CONTINUOUS else "Taxi-v4"
    small = (
        ""
        if name in ("ppo", "a2c")
        else "--algo.learning-starts 50 --algo.replay-ratio 4 --algo.replay-size 5e3"
    )
    assert main(f"train {name} --env {env} --steps 600 --agent.hidden 8 --run-dir a {small}".split()) == 0
    assert main(["resume", "a", "--more-steps", "600"]) == 0
    assert json.loads(Path("a/summary.json").read_text())["updates"] > 1
    assert main(["train", "--config", "a/config.toml", "--init", "a", "--iterations", "1"]) == 0
    capsys.readouterr()
    assert main(["eval", "a", "--episodes", "1", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 1


FED = {"previous_action": True, "previous_reward": True}


@pytest.mark.parametrize(
    ("kind", "env", "options", "names"),
    [
        (
            rlkit.ActorCriticAgent,
            Orders,
            {"recurrent": "lstm", "distribution": "beta", **FED},
            "observation mask state reward action.speed action.target action.unit next_state "
            "probabilities value",
        ),
        (
            rlkit.QAgent,
            Masked,
            {"recurrent": "gru", "dueling": True, "categorical": True},
            "observation mask state action next_state value",
        ),
        (rlkit.ActorQAgent, "Pendulum-v1", {}, "observation action value"),
        pytest.param(
            rlkit.ActorCriticAgent,
            "rlkit_envs:SearchAndClear-v0",
            {"candidates": "sites"},
            "observation.sites observation.status mask action probabilities value",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_kind_of_agent_exports(kind, env, options, names):
    agent = kind(rlkit.SerialSampler(env, 1).spec, seed=0, **options)
    assert list(rlkit.export_onnx(rlkit.Policy(agent), "policy.onnx")) == names.split()


def test_every_preset_resolves_and_flags_override_it():
    found = [
        resolve({"algorithm": name, "preset": preset}) for name in ALGORITHMS for preset in presets(name)
    ]
    assert len(found) > 5
    assert all(run.env and run.steps for _, run in found)
    assert (
        main(["train", "ppo", "--preset", "pendulum", "--steps", "1", "--algo.epochs", "2", "--run-dir", "a"])
        == 0
    )
    config = rlkit.runners.run_paths.recorded_settings("a")
    assert (config["env"], config["algo"]["epochs"], config["algo"]["gamma"]) == ("Pendulum-v1", 2, 0.95)
    assert config["algo"]["lr"].endswith(":1")
    with pytest.raises(rlkit.UsageError, match="Did you mean 'pendulum'"):
        rlkit.train("ppo", preset="pendulm")
