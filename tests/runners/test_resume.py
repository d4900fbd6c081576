import csv
import json
import shutil
import signal
import tomllib
import warnings
from pathlib import Path

import gymnasium
import pytest
import torch

from rlkit import (
    PPO,
    ActorCriticAgent,
    CpuSampler,
    Linear,
    RunFolder,
    Runner,
    UsageError,
    load_policy,
    load_weights,
)
from rlkit.adapters import episode_record
from rlkit.config.tables import read_config
from rlkit.errors import RlkitWarning
from rlkit.runners.assembly import assembled
from tests.agents.test_actor_critic import Own
from tests.toys import ROOT, Counter, Masked, Sampled, UsesGlobals, parts, run, script, weights

SYNCHRONOUS = pytest.mark.parametrize("make_sampler", ["serial", "cpu", "gpu"], indirect=True)


def log_of(folder):
    with open(Path(folder, "progress.csv"), newline="") as file:
        return [
            {key: value for key, value in row.items() if "second" not in key} for row in csv.DictReader(file)
        ]


def names(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def runner_for(sampler, folder, agent=None, seed=0, **options):
    agent = ActorCriticAgent(sampler.spec, seed=seed, **agent or {})
    return Runner(
        sampler,
        agent,
        PPO(agent, lr=Linear(1e-2, 1e-3, 500), minibatch_size=16),
        folder,
        quiet=True,
        **options,
    )


@SYNCHRONOUS
@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
@pytest.mark.parametrize(
    ("env", "agent"),
    [
        ("CartPole-v1", {}),
        (lambda: gymnasium.make("Taxi-v4", max_episode_steps=8), {}),  # a batch ends on a final observation
        (lambda: gymnasium.make("Pendulum-v1", max_episode_steps=30), {}),
        (Sampled, {"model": lambda spec: Own(n_actions=3)}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(make_sampler, env, agent):
    whole = runner_for(make_sampler(env), "whole", agent)
    whole.train(iterations=9)
    runner_for(make_sampler(env), "broken", agent).train(iterations=1)
    for iterations in (4, 5, 9):
        # The seeds come from the checkpoint.
        resumed = runner_for(make_sampler(env, seed=None), "broken", agent, seed=None, resume=True)
        resumed.train(iterations=iterations)
    assert torch.equal(weights(resumed.agent), weights(whole.agent))
    assert log_of("broken") == log_of("whole")
    assert Path("broken/config.toml").read_text() == Path("whole/config.toml").read_text()


def test_a_run_killed_between_checkpoints_ends_as_an_unbroken_one(tmp_path):
    source = """
        import os
        from rlkit import Runner
        from tests.toys import parts
        die = lambda row: row["iteration"] == 8 and os.kill(os.getpid(), 9)
        runner = Runner(*parts("CartPole-v1"), "broken", checkpoint_every_iterations=5, eval_every_steps=999)
        runner.train(until=die)
    """
    assert run(script(tmp_path, source), tmp_path).returncode == -signal.SIGKILL
    with open("broken/progress.csv", "a") as file:
        file.write("9,5")  # half a row
    options = {"eval_every_steps": 999, "quiet": True}
    resumed = Runner(*parts("CartPole-v1"), "broken", resume=True, **options)
    assert (resumed.sampler.steps, resumed.algo.updates) == (5 * 64, 5 * 10)
    whole = Runner(*parts("CartPole-v1"), "whole", **options)
    for runner in (resumed, whole):
        runner.train(steps=1100)
    assert torch.equal(weights(resumed.agent), weights(whole.agent))
    assert log_of("broken") == log_of("whole")


def test_a_run_killed_before_any_checkpoint_starts_again():
    RunFolder(*parts(Counter), "run").close()
    Path("run/progress.csv").write_text("iteration,steps\n1,64\n2,128\n")
    with pytest.warns(RlkitWarning, match="starts again"):
        Runner(*parts(Counter), "run", resume=True).train(steps=1)
    assert [row["steps"] for row in log_of("run")] == ["64"]
    assert "2,128" in next(Path("run").glob("progress_*.csv")).read_text()


def test_resuming_keeps_the_runs_own_settings_and_target():
    limits = {"steps": 9999, "target_return": 6}
    Runner(*parts(Counter), "run", checkpoint_every_iterations=1, keep_checkpoints=99).train(**limits)
    with pytest.warns(RlkitWarning, match="could not be replayed"):
        summary = Runner(*parts(Counter), "run", resume=True).train(**limits)
    assert (summary["iteration"], summary["stop_reason"], len(names("run"))) == (5, "target_return", 5)


def test_an_inexact_resume_says_so():
    sampler, agent, algo = parts("CartPole-v1")
    with RunFolder(sampler, agent, algo, "cut") as folder:
        sampler.collect(agent, stop=lambda: True)
        folder.save_checkpoint()
    with pytest.warns(RlkitWarning, match="cut short"):
        RunFolder(*parts("CartPole-v1"), "cut", resume=True)

    runner = Runner(*parts("CartPole-v1"), "torn", keep_checkpoints=1)
    runner.train(steps=1)
    runner.algo.update = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        runner.train(steps=999)
    assert len(names("torn")) == 2
    with pytest.warns(RlkitWarning, match="middle of an update"):
        Runner(*parts("CartPole-v1"), "torn", resume=True)


def test_the_worker_count_may_change():
    runner_for(parts("Taxi-v4")[0], "run").train(iterations=2)
    whole = runner_for(parts("Taxi-v4")[0], "whole")
    whole.train(iterations=4)
    with CpuSampler("Taxi-v4", 4, 16, workers=3) as sampler:
        with pytest.warns(RlkitWarning, match="mode serial -> cpu") as said:
            resumed = runner_for(sampler, "run", resume=True)
        resumed.train(iterations=4)
    assert len(said) == 1
    torch.testing.assert_close(weights(resumed.agent), weights(whole.agent))


@pytest.mark.parametrize("env", [UsesGlobals, Counter, "rlkit_envs:ConnectFour-v0"])
def test_an_env_that_does_not_replay_starts_anew_and_says_so(make_sampler, env):
    runner_for(make_sampler(env), "run").train(iterations=2)
    with pytest.warns(RlkitWarning, match="4 of 4 envs could not be replayed"):
        resumed = runner_for(make_sampler(env), "run", resume=True)
    resumed.train(iterations=4)
    assert [row["iteration"] for row in log_of("run")] == ["1", "2", "3", "4"]
    assert resumed.algo.steps == resumed.sampler.steps


def test_new_episodes_do_not_repeat_the_first_ones(monkeypatch):
    monkeypatch.setattr(episode_record, "MAX_STEPS", 10)
    sampler, agent, _ = parts("Pendulum-v1")
    first = sampler.collect(agent).observation[0].copy()
    fresh = parts("Pendulum-v1")[0]
    assert fresh.load_state_dict(sampler.state_dict()) == [0, 1, 2, 3]
    assert (fresh.collect(agent).observation[0] != first).all()


def test_a_custom_runner_resumes_with_parts_of_its_own():
    def train(folder, iterations, resume=False):
        sampler, agent, algo = parts(Masked)
        extra = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(extra.bias)
        optimizer = torch.optim.Adam([extra.bias], 0.1)
        with RunFolder(
            sampler, agent, algo, folder, resume=resume, parts={"extra": extra, "adam": optimizer}
        ) as held:
            while sampler.steps < 64 * iterations:
                optimizer.zero_grad()
                (extra.bias * algo.update(sampler.collect(agent))["value_loss"]).sum().backward()
                optimizer.step()
            held.save_checkpoint()
        return [*weights(agent).tolist(), extra.bias.item()]

    train("broken", 2)
    assert train("broken", 5, resume=True) == train("whole", 5)
    with pytest.raises(UsageError, match=r"\['adam', 'extra'\], which would be lost"):
        Runner(*parts(Masked), "whole", resume=True)


def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_is_used():
    whole = Runner(*parts("CartPole-v1"), "run", checkpoint_every_iterations=1)
    whole.train(iterations=3)
    Path("run/checkpoints/step_0000000192/state.safetensors").write_bytes(b"")
    with pytest.warns(RlkitWarning, match="step_0000000192 is damaged"):
        resumed = Runner(*parts("CartPole-v1"), "run", resume=True)
    assert resumed.sampler.steps == 128
    resumed.train(iterations=3)
    assert torch.equal(weights(load_policy("run").agent), weights(whole.agent))
    assert names("run")[0].startswith("damaged_step_0000000192")


def test_checkpoints_by_steps_and_by_time():
    Runner(*parts(Counter), "steps", checkpoint_every_steps=150, keep_checkpoints=99).train(steps=500)
    assert [int(name[5:]) for name in names("steps")] == [192, 320, 512]
    Runner(*parts(Counter), "time", checkpoint_every_seconds=1e-9, keep_checkpoints=99).train(iterations=3)
    assert len(names("time")) == 3


def test_the_last_few_and_the_best_are_kept():
    def peak(env, result):
        result[1] = -abs(env.total - 24)  # in the second batch

    Runner(
        *parts(lambda: Counter(change=peak), 20), "run", checkpoint_every_iterations=1, keep_checkpoints=2
    ).train(iterations=6)
    assert [int(name[5:]) // 320 for name in names("run")] == [2, 5, 6]
    assert torch.equal(
        *(weights(load_policy(f"run/{name}").agent) for name in ("best", "checkpoints/step_0000000640"))
    )


def test_the_best_evaluation_is_saved_as_it_happens():
    Runner(*parts("CartPole-v1"), "run", eval_every_steps=64, eval_episodes=3, keep_checkpoints=1).train(
        iterations=12
    )
    best = max(log_of("run"), key=lambda row: float(row["eval_return_mean"]))
    assert f"step_{int(best['steps']):010d}" in names("run")
    assert len(names("run")) <= 2


def test_two_writers_cannot_share_a_folder(tmp_path):
    source = "from rlkit import Runner\nfrom tests.toys import *\nRunner(*parts(Counter), 'run', resume=True)"
    with RunFolder(*parts(Counter), "run"):
        assert "being written by another run" in run(script(tmp_path, source), tmp_path).stderr
    first, second = (Runner(*parts(Counter), "run", resume=True) for _ in range(2))
    first.train(steps=1)
    with pytest.raises(UsageError, match="Another run has written"):
        second.train(steps=1)


def test_there_must_be_a_run_to_resume():
    with pytest.raises(UsageError, match="no run to resume"):
        Runner(*parts(Counter), "typo", resume=True)
    Runner(*parts(Counter), "run").train(steps=1)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UsageError, match="checkpoints are gone"):
        Runner(*parts(Counter), "run", resume=True)
    assert len(log_of("run")) == 1


def tagged(**tags):
    return lambda: gymnasium.Wrapper(type("Tagged", (Sampled,), {"metadata": {"tags": tags}})())


@pytest.mark.parametrize(
    ("env", "agent", "tags", "difference"),
    [
        (tagged(feature_version=2), {}, {"reward_version": 1}, "the tag feature_version is 2, not 1"),
        (Sampled, {}, {"reward_version": 1}, "the tag feature_version is missing, not 1"),
        (tagged(feature_version=1), {}, {"reward_version": "b"}, "the tag reward_version is b, not 1"),
        (Counter, {}, {"reward_version": 1}, r"observations are Box\(\(2,\)"),
        (
            tagged(feature_version=1),
            {"hidden": [8]},
            {"reward_version": 1},
            r"weight is \[8, 3\], not \[64, 3\]",
        ),
        (tagged(feature_version=1), {"activation": "relu"}, {"reward_version": 1}, "relu, not tanh"),
    ],
)
def test_a_mismatch_fails_and_shows_the_difference(env, agent, tags, difference):
    Runner(*parts(tagged(feature_version=1)), "run", tags={"reward_version": 1}).train(steps=1)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=difference):
        Runner(*parts(env, agent=agent), "run", resume=True, tags=tags)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_tags_are_checked_for_policies_and_weights():
    trained = Runner(*parts(tagged(feature_version=1)), "run", tags={"reward_version": 1})
    trained.train(steps=1)
    load_policy("run", tags={"feature_version": 1, "reward_version": "1"})
    with pytest.raises(UsageError, match="feature_version is 3, not 1"):
        load_policy("run", tags={"feature_version": 3})
    agent = parts(tagged(feature_version=2))[1]
    with pytest.raises(UsageError, match="feature_version is 2, not 1"):
        load_weights(agent, "run")
    load_weights(agent, "run", ignore_tags=["feature_version"])
    assert torch.equal(weights(agent), weights(trained.agent))


@pytest.mark.parametrize("fixture", sorted(ROOT.glob("tests/fixtures/format_*")), ids=lambda path: path.name)
def test_a_run_of_each_format_version_loads_and_resumes(fixture):
    expected = json.loads((fixture / "expected.json").read_text())
    policy = load_policy(fixture)
    assert [policy.act(observation).item() for observation in expected["observations"]] == pytest.approx(
        expected["actions"], rel=1e-4
    )
    shutil.copytree(fixture, "run")
    with warnings.catch_warnings(action="ignore"):  # library versions may have moved on
        runner = Runner(*parts("Pendulum-v1", 2, agent={"hidden": [4]}), "run", resume=True)
    assert (runner.sampler.steps, runner.algo.updates) == (64, 8)
    trained_with = tomllib.loads((fixture / "config.toml").read_text())["algo"]
    settings = runner.algo.settings
    for name in ("epochs", "minibatch_size", "gamma"):
        assert getattr(settings, name) == trained_with[name]
    assert str(settings.lr) == str(trained_with["lr"])
    assert settings.scale_actions == trained_with.get("scale_actions", False)
    assert runner.train(steps=96)["iteration"] == 3


@pytest.mark.parametrize("fixture", sorted(ROOT.glob("tests/fixtures/replay_*")), ids=lambda path: path.name)
def test_a_replay_of_each_format_version_resumes(fixture):
    shutil.copytree(fixture, "run")
    with (
        warnings.catch_warnings(action="ignore"),
        assembled(*read_config(fixture / "config.toml"), "run", True) as runner,
    ):
        assert (len(runner.algo.replay), runner.algo.updates) == (96, 16)
        assert runner.train(iterations=4)["updates"] == 24
