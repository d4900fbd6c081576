import csv
import io
import json
import signal
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlkit import (
    PPO,
    ActorCriticAgent,
    CpuSampler,
    CsvLogger,
    EnvError,
    Linear,
    ProgressBar,
    Runner,
    Tracker,
    UsageError,
    load_policy,
)
from rlkit.checkpoints.contents import Checkpoint
from rlkit.errors import RlkitWarning
from tests.toys import Counter, UsesGlobals, failing, parts, weights


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_the_run_folder(capsys):
    summary = Runner(*parts("Taxi-v4", algo={"lr": Linear(1e-3, 0, 500)}), "run").train(steps=129)
    assert "from info['action_mask']" in capsys.readouterr().out
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert (summary["steps"], summary["updates"], summary["stop_reason"]) == (192, 12, "steps")
    assert summary["steps_per_second"] == pytest.approx(192 / summary["seconds"])
    rows = rows_of("run/progress.csv")
    assert [row["steps"] for row in rows] == ["64", "128", "192"]
    assert {"seconds", "return_mean", "approx_kl", "clip_fraction", "entropy", "explained_variance"} < set(
        rows[0]
    )
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert (config["env"], config["seed"], config["agent"]["hidden"]) == ("Taxi-v4", 0, [64, 64])
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_0000000192"]


def test_a_run_is_never_overwritten():
    early, late = (Runner(*parts(Counter), "run", quiet=True) for _ in range(2))
    early.train(steps=1)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(UsageError, match="already holds a run"):
        late.train(steps=1)
    with pytest.raises(UsageError, match="already holds a run"):
        Runner(*parts(Counter), "run")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}


def test_each_default_folder_is_fresh():
    for _ in range(3):
        Runner(*parts(Counter), quiet=True).train(steps=1)
    assert len(list(Path("runs").glob("Counter-*/summary.json"))) == 3


def test_ten_short_calls_equal_one_long_one():
    short, long = (
        Runner(*parts("CartPole-v1", algo={"lr": Linear(1e-2, 0, 999)}), quiet=True) for _ in range(2)
    )
    for call in range(1, 11):
        short.train(steps=50 * call)
    long.train(steps=500)
    assert torch.equal(weights(load_policy(short.run_dir).agent), weights(long.agent))
    logs = [
        [row["policy_loss"] for row in rows_of(runner.run_dir / "progress.csv")] for runner in (short, long)
    ]
    assert logs[0] == logs[1]


def test_max_seconds_cuts_a_long_batch_even_inside_a_row(make_sampler):
    sampler = make_sampler(lambda: Counter(change=lambda *_: time.sleep(0.125)), 200, 10_000)
    agent = ActorCriticAgent(sampler.spec)
    summary = Runner(sampler, agent, PPO(agent), quiet=True).train(max_seconds=0.2)
    assert summary["stop_reason"] == "max_seconds"
    assert summary["steps"] < 100


def test_stopping_at_a_target_return_or_a_condition():
    def stopped(settings=None, **limits):
        summary = Runner(*parts(Counter), quiet=True, **settings or {}).train(iterations=9, **limits)
        return summary["stop_reason"], summary["iteration"]

    # Every episode returns 6, and the hundredth ends in the fifth batch.
    assert stopped(target_return=6) == ("target_return", 5)
    assert stopped(target_return=6.1) == ("iterations", 9)
    assert stopped({"eval_every_steps": 7 * 64}, target_return=6) == ("target_return", 7)
    assert stopped(until=lambda row: row["steps"] > 100) == ("condition", 2)


def one_in_four_wins(env, result):
    """A win pays 1 at the first step, and a loss takes all the steps."""
    won = env.t == 1 and env.np_random.random() < 0.25
    result[1:3] = float(won), won or result[2]


def test_the_episodes_that_end_first_neither_meet_a_target_nor_make_a_best_checkpoint():
    sampler, agent, algo = parts(lambda: Counter(6, change=one_in_four_wins), 400, 2)
    runner = Runner(sampler, agent, algo, "run", quiet=True, checkpoint_every_iterations=1)
    with pytest.warns(RlkitWarning, match="does not count until every env has ended an episode"):
        runner.train(iterations=2, target_return=0.5)
    assert Checkpoint.read("run/best").meta["score"] == {"of": "early_return_mean", "value": 1}
    assert runner.train(iterations=12, target_return=0.5)["stop_reason"] == "iterations"
    rows = rows_of("run/progress.csv")
    assert (rows[0]["return_mean"], rows[0]["even_episodes"]) == ("1", "0")
    fair = [float(row["return_mean"]) for row in rows if int(row["even_episodes"])]
    assert fair == pytest.approx([0.25] * 10, abs=0.07)
    assert Checkpoint.read("run/best").meta["score"]["value"] == pytest.approx(max(fair))


@pytest.mark.filterwarnings("ignore::rlkit.errors.RlkitWarning")
def test_nor_do_they_count_when_the_envs_start_anew_on_resuming():
    def envs(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: Counter(6, change=one_in_four_wins)] * num_envs)

    def stopped(resume, **limits):
        summary = Runner(*parts(envs, 400, 2), "run", resume=resume, quiet=True).train(**limits)
        return summary["stop_reason"], summary["iteration"]

    assert stopped(False, iterations=3) == ("iterations", 3)
    assert stopped(True, iterations=6, target_return=0.1) == ("target_return", 3)
    assert stopped(True, iterations=6, target_return=0.36) == ("iterations", 6)


def test_evaluation_leaves_training_as_it_was(make_sampler):
    def train(**settings):
        sampler = make_sampler(lambda: gymnasium.wrappers.TimeLimit(UsesGlobals(), 5))
        agent = ActorCriticAgent(sampler.spec, seed=0)
        runner = Runner(sampler, agent, PPO(agent), quiet=True, **settings)
        runner.train(iterations=3)
        return weights(agent), [
            row.get("eval_return_mean") for row in rows_of(runner.run_dir / "progress.csv")
        ]

    (plain, _), (serial, scores), (parallel, same_scores) = (
        train(**settings)
        for settings in ({}, {"eval_every_steps": 50}, {"eval_every_steps": 50, "eval_workers": 2})
    )
    assert torch.equal(plain, serial)
    assert torch.equal(plain, parallel)
    assert [bool(score) for score in scores] == [False, True, False]
    assert scores == same_scores


def test_info_keys_reach_every_logger():
    def report(env, result):
        result[4] = {"time": 2.5} | ({"success": True} if env.episode % 2 else {})

    seen = []
    settings = {"info_keys": ["success", "time"], "eval_every_steps": 1, "tensorboard": True}
    Runner(
        *parts(lambda: Counter(4, change=report)),
        "run",
        loggers=[SimpleNamespace(log=seen.append)],
        **settings,
    ).train(1)
    assert [seen[0][f"{key}_mean"] for key in ("success", "time", "eval_success", "eval_time")] == [
        0.5,
        2.5,
        0.5,
        2.5,
    ]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("success_mean")
    assert [(event.step, event.value) for event in events] == [(64, 0.5)]


@pytest.mark.parametrize(
    ("call", "nearest"),
    [
        (lambda: CpuSampler(Counter, worker=2), "workers"),
        (lambda: parts(Counter, agent={"hiden": [8]}), "hidden"),
        (lambda: Runner(*parts(Counter), eval_every_step=5), "eval_every_steps"),
        (lambda: Runner(*parts(Counter)).train(max_second=5), "max_seconds"),
    ],
)
def test_a_mistyped_setting_gets_the_nearest_name(call, nearest):
    with pytest.raises(UsageError, match=f"Did you mean '{nearest}'"):
        call()


def test_what_was_learned_before_a_nan_observation_is_saved():
    runner = Runner(*parts(failing(1, 40, lambda result: result[0].fill(float("nan")))), quiet=True)
    with pytest.raises(EnvError, match=r"env 1 .* step 40 "):
        runner.train(steps=10_000)
    assert json.loads((runner.run_dir / "summary.json").read_text())["stop_reason"] == "error"
    assert torch.equal(weights(load_policy(runner.run_dir).agent), weights(runner.agent))


def test_the_last_good_checkpoint_stays_after_a_nan_loss():
    runner = Runner(*parts(Counter), quiet=True)
    runner.train(steps=1)
    good = weights(runner.agent)
    runner.agent.model.value.layers[0].weight.data[0, 0] = float("nan")
    with pytest.raises(FloatingPointError):
        runner.train(steps=999)
    assert torch.equal(weights(load_policy(runner.run_dir).agent), good)


def test_an_interrupt_inside_an_env_still_saves():
    def twice(_):
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)

    runner = Runner(*parts(failing(0, 20, twice)), "run", quiet=True)
    with pytest.raises(KeyboardInterrupt):
        runner.train(steps=999)
    assert json.loads(Path("run/summary.json").read_text())["stop_reason"] == "SIGINT"
    assert torch.equal(weights(load_policy("run").agent), weights(runner.agent))


def test_the_log_splits_the_time(make_sampler):
    sampler = make_sampler(lambda: Counter(change=lambda *_: time.sleep(0.01)), 1, 5)
    agent = ActorCriticAgent(sampler.spec)
    summary = Runner(sampler, agent, PPO(agent), "run", quiet=True).train(iterations=2)
    assert summary["env_seconds"] >= 0.1  # sleep's own promise
    assert min(summary["inference_seconds"], summary["learning_seconds"]) > 0
    assert (summary["waiting_seconds"] > 0) == (sampler.mode != "serial")
    assert [row["lag"] for row in rows_of("run/progress.csv")] == ["0", str(int(sampler.mode == "async"))]


def test_mistakes_leave_no_folder():
    sampler, agent, algo = parts(Counter)
    for limits in ({}, {"steps": -1}):
        with pytest.raises(UsageError, match="steps"):
            Runner(sampler, agent, algo, "run").train(**limits)
    with pytest.raises(UsageError, match="another agent"):
        Runner(sampler, agent, parts(Counter)[2], "run")
    assert not Path("run").exists()


def test_the_tracker_averages_recent_episodes():
    sampler, agent, _ = parts(
        lambda: Counter(2, change=lambda env, result: result.__setitem__(1, env.episode)), 1, 2
    )
    tracker = Tracker(window=2)
    assert [tracker.add(sampler.collect(agent))["return_mean"] for _ in range(3)] == [2, 3, 5]


def test_the_tracker_averages_all_of_a_batch_that_exceeds_its_window():
    sampler, agent, _ = parts(
        lambda: Counter(1, change=lambda env, result: result.__setitem__(1, env.episode)), 2, 5
    )
    tracker = Tracker(window=2)
    assert [tracker.add(sampler.collect(agent))["return_mean"] for _ in range(2)] == [3, 8]


def test_csv_columns_may_come_and_go_and_stay_text():
    CsvLogger("log.csv").log({"a": 1, "b": float("nan")})
    CsvLogger("log.csv").log({"a": 123_456_789, "=x,y": -0.5})
    assert Path("log.csv").read_text() == 'a,b,"\'=x,y"\n1,,\n123456789,,-0.5\n'


@pytest.mark.parametrize("on_terminal", [False, True])
def test_progress_shows_return_rate_and_time_left(on_terminal):
    screen = io.StringIO()
    console = Console(
        file=screen, force_terminal=on_terminal, force_interactive=on_terminal, width=80, _environ={}
    )
    with ProgressBar(70_000, console) as bar:
        bar.log({"steps": 5_000, "steps_per_second": 1000.0, "return_mean": 7.5})
    assert "5,000 steps | return 7.50 | 1,000 steps/s | 0:01:05 left" in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == on_terminal
