"""Callbacks, loggers and evaluation on another env, through `Runner`, `train` and the command line."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import rlkit
from rlkit import PPO, ActorCriticAgent, DeviceSampler, Runner, UsageError, load_policy
from rlkit.cli.main import main
from rlkit.errors import RlkitWarning
from tests.runners.test_resume import log_of
from tests.toys import Jobs, parts, weights


def runner_for(folder="run", env=Jobs, **options):
    return Runner(*parts(env, 2, 5, step_info_keys=["cost"]), folder, quiet=True, **options)


def config_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


class Counts:
    def __init__(self):
        self.calls = 0

    def __call__(self, runner, batch, row):
        self.calls += 1
        return {"calls": self.calls}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Remembers:
    def __init__(self):
        self.events = []

    def start(self, config, run_dir):
        self.events.append((config["algo"]["epochs"], run_dir.name))

    def log(self, row):
        self.events.append(row["iteration"])

    def close(self):
        self.events.append("closed")


def test_callbacks_see_the_batch_and_add_columns_in_turn():
    def cost(runner, batch, row):
        return {
            "cost": batch.info["cost"][batch.valid].mean(),
            "as_tensor": torch.ones(1, requires_grad=True),
        }

    def doubled(runner, batch, row):
        row["doubled"] = 2 * row["cost"]

    runner_for(callbacks=[cost, doubled, lambda *given: given[2]]).train(iterations=1)
    assert [log_of("run")[0][key] for key in ("cost", "as_tensor", "doubled")] == ["3", "1", "6"]


@pytest.mark.parametrize(
    ("callback", "reason"),
    [
        (lambda runner, _, row: runner.stop("solved") if row["iteration"] % 2 == 0 else None, "solved"),
        (lambda _, batch, row: batch.valid.any() & (row["iteration"] % 2 == 1), "<lambda>"),
    ],
)
def test_a_callback_stops_the_run_after_a_batch_that_is_logged_and_saved(callback, reason):
    runner = runner_for(callbacks=[callback])
    assert [runner.train(iterations=9)["iteration"] for _ in range(2)] == [2, 4]
    assert json.loads(Path("run/summary.json").read_text())["stop_reason"] == reason
    assert torch.equal(weights(load_policy("run").agent), weights(runner.agent))


@pytest.mark.parametrize(
    ("result", "words"),
    [(3, "may return a dict"), ({"steps": 1.5}, "own column 'steps'"), ({"a": [1, 2]}, "one number")],
)
def test_a_bad_result_is_named_and_nothing_is_lost(result, words):
    logger = Remembers()
    runner = runner_for(callbacks=[lambda *_: result], loggers=[logger])
    with pytest.raises(UsageError, match=words):
        runner.train(iterations=3)
    assert logger.events == [(10, "run"), 1, "closed"]
    assert torch.equal(weights(load_policy("run").agent), weights(runner.agent))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"callbacks": Counts()}, "must be a list"),
        ({"callbacks": [Counts]}, "must be a list"),
        ({"callbacks": [type("Bad", (Counts,), {"state_dict": lambda _: {1, 2}})()]}, "must hold only"),
        ({"loggers": [print]}, "method log"),
        ({"eval_env": "CartPole-v1"}, "evaluation's env: there, observations are"),
        ({"eval_env_args": {"levle": 2}}, "levle"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, words):
    with pytest.raises(UsageError, match=words):
        runner_for(**options)
    assert not Path("run").exists()


def test_a_callbacks_state_is_checkpointed_and_never_dropped(capsys):
    runner_for(callbacks=[Counts()]).train(iterations=2)
    with pytest.raises(UsageError, match="callbacks"):
        runner_for(resume=True)
    assert main(["resume", "run", "--more-steps", "1"]) == 2
    assert "callbacks came from Python code" in capsys.readouterr().err
    runner_for(callbacks=[Counts().__call__], resume=True).train(iterations=3)
    assert [row["calls"] for row in log_of("run")] == ["1", "2", "3"]


def test_another_env_is_evaluated_and_picks_the_best_checkpoint():
    levels, saved = [20, 90, 30], []

    def next_level(runner, batch, row):
        assert 5 * levels[0] < row["eval_return_mean"] < 5 * levels.pop(0) + 5
        saved.append(weights(runner.agent))

    options = {"eval_every_steps": 1, "eval_episodes": 1, "callbacks": [next_level]}
    runner_for(eval_env=lambda: Jobs(level=levels[0]), **options).train(iterations=3)
    assert torch.equal(weights(load_policy("run/best").agent), saved[1])
    with pytest.raises(UsageError, match="Pass eval_env= again"):
        runner_for(resume=True)


def test_other_arguments_go_over_the_training_envs_and_last_a_resume():
    flags = "--env-args length=2 level=3 --eval-env-args level=40 --eval-every-steps 1 --eval-episodes 1"
    command = f"train ppo --env tests.toys:Jobs --n-envs 1 --horizon 4 --steps 1 --run-dir run {flags}"
    assert main(command.split()) == main(["resume", "run", "--more-steps", "1"]) == 0
    assert [
        (float(row["return_mean"]) // 2, float(row["eval_return_mean"]) // 2) for row in log_of("run")
    ] == [(3, 40)] * 2
    with pytest.warns(RlkitWarning, match="evaluation's env has changed"):
        rlkit.train("ppo", "run", resume=True, iterations=3, eval_env_args={"level": 4}, quiet=True)


def test_an_evaluation_env_alone_turns_evaluation_on():
    assert runner_for(eval_env=Jobs).settings.eval_every_steps == 10_000


def test_device_mode_evaluates_on_an_ordinary_env():
    sampler = DeviceSampler("rlkit_envs:TensorCartPole-v0", 4, 8, seed=0)
    agent = ActorCriticAgent(sampler.spec, seed=0)
    options = {"eval_env": "CartPole-v1", "eval_env_args": {"max_episode_steps": 3}, "eval_every_steps": 1}
    Runner(sampler, agent, PPO(agent), "run", quiet=True, **options).train(iterations=1)
    assert log_of("run")[0]["eval_return_mean"] == "3"


@pytest.mark.parametrize("line", ['eval_env = "theirs:make"', 'wandb = "theirs"', 'mlflow = "theirs"'])
def test_a_run_from_elsewhere_chooses_no_code_and_no_service(line, capsys):
    rlkit.train("ppo", "run", env="CartPole-v1", n_envs=1, horizon=4, iterations=1, quiet=True)
    Path("theirs.py").write_text("raise SystemExit('imported')")
    Path("run/config.toml").write_text(line + "\n" + Path("run/config.toml").read_text())
    assert main(["resume", "run", "--more-steps", "1"]) == 2
    assert "--trust-code" in capsys.readouterr().err
    with pytest.raises(UsageError, match="trust"):
        rlkit.train("ppo", "run", resume=True, iterations=2)
    with pytest.raises(UsageError, match="cannot supply"):
        Runner(*parts("CartPole-v1"), "run", resume=True)


def test_train_takes_and_resumes_what_a_notebook_defines(monkeypatch):
    def define(name, *bases, **members):
        kind = type(name, bases, {"__module__": "__main__", **members})
        monkeypatch.setattr(sys.modules["__main__"], name, kind, raising=False)
        return kind

    env, algo, logger = define("Shop", Jobs), define("Mine", PPO), Remembers()
    own = {"env": env, "loggers": [logger], "quiet": True}
    rlkit.train(algo, "run", n_envs=2, horizon=5, algo={"epochs": 2}, steps=10, callbacks=[Counts()], **own)
    assert config_of("run")["python_only"] == ["env", "algorithm", "callbacks"]
    with pytest.raises(UsageError, match="callbacks came from Python code"):
        rlkit.train(algo, "run", resume=True, iterations=2, **own)
    rlkit.train(algo, "run", resume=True, iterations=2, callbacks=[Counts()], **own)
    assert logger.events == [(2, "run"), 1, "closed", (2, "run"), 2, "closed"]
    assert [row["calls"] for row in log_of("run")] == ["1", "2"]
