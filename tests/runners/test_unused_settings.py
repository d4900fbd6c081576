import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from torch import nn

import rlkit
from rlkit.cli.main import main
from rlkit.config.tables import resolve
from rlkit.experiments.sweep_plan import folder_name
from tests.toys import ROOT, parts


@pytest.mark.parametrize(
    ("algorithm", "settings", "name"),
    [
        ("ppo", {"workers": 4}, "workers"),
        ("ppo", {"overlap": True}, "overlap"),
        ("ppo", {"mode": "cpu", "inference": "server"}, "inference"),
        ("ppo", {"eval_episodes": 5}, "eval_episodes"),
        ("ppo", {"ignore_tags": ["a"]}, "ignore_tags"),
        ("ppo", {"masks": False, "mask_key": "legal"}, "mask_key"),
        ("ppo", {"agent": {"cnn": "small"}}, "cnn"),
        ("ppo", {"agent": {"recurrent_size": 8}}, "recurrent_size"),
        ("ppo", {"agent": {"distribution": "beta"}}, "distribution"),
        ("ppo", {"env": "Pendulum-v1", "agent": {"distribution": "beta", "log_std": -1}}, "log_std"),
        ("dqn", {"agent": {"atoms": 11}}, "atoms"),
        ("dqn", {"algo": {"priority_alpha": 0.5}}, "priority_alpha"),
        (
            "dqn",
            {"agent": {"categorical": True}, "algo": {"huber_delta": 2, "replay_size": 999}},
            "huber_delta",
        ),
        ("sac", {"algo": {"tune_temperature": False, "target_entropy": 1}}, "target_entropy"),
    ],
)
def test_a_setting_without_effect_is_refused(algorithm, settings, name):
    with pytest.raises(rlkit.UsageError, match=f"^{name}=.* does nothing"):
        rlkit.train(algorithm, "run", **{"env": "CartPole-v1", "iterations": 1} | settings)
    assert not Path("run").exists()


def test_the_classes_refuse_them_too():
    with pytest.raises(rlkit.UsageError, match=r"cnn='small' does nothing with a module of your own"):
        parts("CartPole-v1", agent={"encoder": nn.Linear(4, 4), "cnn": "small"})
    with pytest.raises(rlkit.UsageError, match="eval_workers=2 does nothing"):
        rlkit.Runner(*parts("CartPole-v1"), eval_workers=2)
    with pytest.raises(rlkit.UsageError, match="mask_key='legal' does nothing"):
        rlkit.SerialSampler("CartPole-v1", masks=False, mask_key="legal")


def test_a_sweep_that_has_trained_with_such_a_setting_goes_on(capsys):
    """Its folder would refuse the file if the setting were taken out."""
    base = {"algorithm": "ppo", "env": "CartPole-v1", "iterations": 1, "horizon": 4, "workers": 2}
    Path("a.toml").write_text(tomli_w.dumps(base | {"sweep": {"seeds": [0], "episodes": 1}}))
    assert main(["sweep", "a.toml", "--out", "out"]) == 2
    assert "workers=2 does nothing" in capsys.readouterr().err
    run = Path("out", f"{folder_name({})}-seed0")
    rlkit.train(run_dir=run, **base | {"workers": None})
    (run / "result.json").write_text('{"return_mean": 7}')
    Path("out/sweep.json").write_text(
        json.dumps(base | {"agent": {}, "algo": {}, "episodes": 1, "search": {}})
    )
    assert main(["sweep", "a.toml", "--out", "out"]) == 0
    assert "base, seed 0: 7.00" in capsys.readouterr().out


def test_turning_a_feature_off_drops_what_a_file_or_preset_had_set_for_it():
    Path("a.toml").write_text("[algo]\nprioritized = true\npriority_alpha = 0.5\nreplay_size = 999")
    words = "train dqn --config a.toml --env CartPole-v1 --iterations 1 --algo.no-prioritized --run-dir run"
    assert main(words.split()) == 0
    assert tomllib.loads(Path("run/config.toml").read_text())["algo"]["priority_alpha"] == 0.6
    assert main(["train", "--config", "run/config.toml"]) == 0  # with every default spelled out
    resolve({"algorithm": "ppo", "preset": "car-racing", "mode": "serial"})[1].refuse_unused()


def test_a_format_1_run_that_had_such_settings_opens_and_resumes():
    """Its atoms are those that it was trained with, until the returns outgrow them."""
    shutil.copytree(ROOT / "tests/fixtures/categorical_format_1", "run")
    assert rlkit.load_policy("run").agent.support.tolist() == [-2, 0, 2]
    assert main(["resume", "run", "--more-steps", "32"]) == 0
    assert rlkit.load_policy("run").agent.support[-1] > 5
    rlkit.train("dqn", env="CartPole-v1", iterations=1, algo={"replay_size": 999}, init="run")


@pytest.mark.parametrize(
    ("make", "answer"),
    [
        (lambda agent: rlkit.DQN(agent, learning_rate=1), "Did you mean 'lr'"),
        (lambda agent: rlkit.DQN(agent, gradient_steps=4), "Did you mean 'replay_ratio'"),
        (lambda agent: rlkit.DQN(agent, n_steps=4), "Did you mean 'n_step'"),
        (lambda agent: rlkit.DQN(agent, policy_kwargs={}), "the agent's 'hidden'"),
        (lambda agent: rlkit.QAgent(agent.spec, use_sde=True), "no such setting"),
        (lambda agent: rlkit.train("ppo", total_timesteps=1), "Did you mean 'steps'"),
        (lambda agent: rlkit.evaluate(agent, "CartPole-v1", n_eval_episodes=1), "Did you mean 'episodes'"),
    ],
)
def test_a_name_from_stable_baselines3_is_answered_with_ours(make, answer):
    with pytest.raises(rlkit.UsageError, match=answer):
        make(rlkit.QAgent(rlkit.SerialSampler("CartPole-v1").spec))


@pytest.mark.parametrize(
    ("flag", "ours"), [("--learning-rate=1", "--algo.lr"), ("--algo.n-steps", "--horizon")]
)
def test_so_is_a_flag(flag, ours, capsys):
    assert main(["train", "ppo", "--env", "CartPole-v1", flag]) == 2
    assert f"Did you mean '{ours}'" in capsys.readouterr().err


def test_resume_answers_with_its_own_spelling(capsys):
    assert main(["resume", "run", "--learning-rate", "1"]) == 2
    assert "Did you mean '--algo.lr'" in capsys.readouterr().err
