"""Callbacks, loggers and evaluation on another env, through `Runner`, `train` and the command line."""

import json
import sys
import tomllib
import warnings
from pathlib import Path

import gymnasium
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
    with pytest.warns(RlkitWarning, match="best checkpoint is chosen anew"):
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


def test_train_resumes_a_local_env_with_its_args_and_asks_for_its_preprocessing():
    def make(level):
        return Jobs(level)

    def doubled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)

    options = {"env": make, "n_envs": 1, "horizon": 8, "quiet": True}
    rlkit.train("ppo", "run", env_args={"level": 7}, preprocess=doubled, iterations=1, **options)
    with pytest.raises(UsageError, match="preprocess came from Python"):
        rlkit.train("ppo", "run", resume=True, iterations=2, **options)
    rlkit.train("ppo", "run", resume=True, iterations=2, preprocess=doubled, **options)
    assert 70 <= float(log_of("run")[-1]["return_mean"]) <= 80


def test_equal_callbacks_each_keep_their_state():
    class Equal(Counts):
        def __eq__(self, other):
            return True

    runner_for(callbacks=[Equal(), Equal()]).train(iterations=2)
    runner_for(callbacks=(again := [Equal(), Equal()]), resume=True)
    assert [each.calls for each in again] == [2, 2]


def test_a_tensor_may_stop_the_run_and_a_logger_may_change_its_row():
    class Greedy:
        def log(self, row):
            row.clear()

    runner = runner_for(callbacks=[lambda *_: torch.tensor(False)], loggers=[Greedy()])
    assert runner.train(iterations=9)["iteration"] == 1
    with pytest.raises(UsageError, match="loggers must be"):
        runner_for("other", loggers=[Greedy])


def test_longer_episodes_of_the_evaluations_env_are_not_cut():
    options = {"eval_env_args": {"length": 5001}, "eval_episodes": 1, "eval_every_steps": 1}
    runner_for(**options).train(iterations=1)
    assert log_of("run")[0]["eval_cut_episodes"] == "0"


def test_another_evaluation_env_does_not_inherit_the_args():
    runner_for(eval_env=Jobs, eval_env_args={"level": 2}).train(iterations=1)
    resumed = runner_for(resume=True, eval_env=None)
    assert not resumed.settings.eval_env_args
    with pytest.warns(RlkitWarning, match="best checkpoint is chosen anew"):
        resumed.train(iterations=2)


def test_a_newer_env_arg_is_not_silently_undone_by_set_attr():
    runner = runner_for()
    runner.sampler.set_attr("level", 2)
    runner.train(iterations=1)
    with pytest.warns(RlkitWarning) as caught:
        resumed = Runner(*parts(Jobs, 2, 5, env_args={"level": 9}), "run", resume=True)
    assert any("overridden by this run's set_attr" in str(each.message) for each in caught)
    resumed.sampler.override_env_args({"level": 50})
    assert resumed.sampler.get_attr("level") == (50, 50)


def test_slips_of_a_ported_program_get_a_hint():
    runner = Runner(*parts(Jobs, 2, 5), quiet=True, callbacks=[lambda _, batch, row: batch.info["cost"]])
    with pytest.raises(TypeError, match="step_info_keys"):
        runner.train(iterations=1)
    with pytest.raises(UsageError, match=r"spec\.observation_space"):
        ActorCriticAgent(runner.sampler.spec, encoder=lambda space: torch.nn.Linear(space.shape[0], 4))


def test_a_resume_with_another_evaluation_env_drops_the_old_ones_args_and_score():
    options = {"quiet": True, "n_envs": 2, "horizon": 8, "eval_every_steps": 4, "eval_episodes": 1}
    run = rlkit.train("ppo", env=Jobs, eval_env_args={"level": 100}, iterations=1, **options)
    rows = []
    options |= {"eval_env": Jobs, "callbacks": [lambda runner, batch, row: rows.append(row)]}
    with pytest.warns(match="best checkpoint is chosen anew"):
        rlkit.train("ppo", run, resume=True, target_return=50, iterations=2, **options)
    assert [5 < row["eval_return_mean"] < 10 for row in rows] == [True]


@pytest.mark.parametrize("changed", ["eval_env_args", "env_args"])
def test_scores_on_an_earlier_task_never_compete_and_its_best_is_kept(changed):
    def train(level, iterations, resume=True, **limits):
        sampler = rlkit.SerialSampler(Jobs, 2, 8, env_args={"level": level} if changed == "env_args" else {})
        agent = ActorCriticAgent(sampler.spec)
        options = {"eval_env_args": {"level": level}} if changed == "eval_env_args" else {}
        options |= {"eval_every_steps": 1, "eval_episodes": 1, "keep_checkpoints": 1, "quiet": True}
        with sampler:
            runner = Runner(sampler, agent, rlkit.PPO(agent), "run", resume=resume, **options)
            return runner.train(iterations=iterations, **limits)

    train(100, 1, resume=False)
    [earlier_best] = Path("run/checkpoints").absolute().iterdir()
    with pytest.warns(RlkitWarning, match=f"earlier best is kept as {earlier_best}"):
        train(1, 3)
    assert earlier_best.exists()
    assert 5 <= load_policy("run/best").origin["score"]["value"] < 10
    with warnings.catch_warnings(action="error"):
        assert train(1, 4, target_return=50)["stop_reason"] == "iterations"
