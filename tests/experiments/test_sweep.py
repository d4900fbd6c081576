import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import optuna
import psutil
import pytest

from rlkit.cli.main import main
from rlkit.config.run import RunConfig
from rlkit.experiments.search import returns_so_far
from rlkit.experiments.sweep_plan import SweepPlan, folder_name
from rlkit.system.resources import usable_cores
from tests.toys import is_running, wait_until

BASE = """
algorithm = "ppo"
env = "FrozenLake-v1"
steps = 2048
[agent]
hidden = [8]
[sweep]
episodes = 3
"""


def write(rest, base=BASE):
    Path("s.toml").write_text(base + rest)


def results():
    return {
        row["variant"]: row for row in csv.DictReader(Path("runs/s/results.csv").read_text().splitlines())
    }


def test_a_grid_goes_on_past_a_failure_and_takes_more_seeds_later(capsys):
    grid = '[sweep.grid]\nalgo.lr = [1e-3]\nenv_args.map_name = ["4x4", "no such map"]'
    write(f"seeds = [0]\n{grid}")
    assert main(["sweep", "s.toml"]) == 1
    (done,) = Path("runs/s").glob("*/result.json")
    written = done.stat().st_mtime_ns
    write(f"seeds = [0, 1]\n{grid}")
    assert main(["sweep", "s.toml"]) == 1
    assert done.stat().st_mtime_ns == written
    assert [(row["runs"], row["unfinished"]) for row in results().values()] == [("2", "0"), ("0", "2")]
    assert "lr = 0.001" in (done.parent / "config.toml").read_text()
    assert "no such map" in next(Path("runs/s").glob("*no_such*/output.txt")).read_text()
    assert Path("runs/s/curves.png").stat().st_size > 5000
    write("", BASE.replace("2048", "4096"))
    assert main(["sweep", "s.toml"]) == 2
    assert "other settings (steps)" in capsys.readouterr().err


def test_runs_are_ranked_on_the_evaluation_env():
    base = BASE.replace('"FrozenLake-v1"', '"tests.toys:Jobs"\neval_env_args = {level = 100}')
    write("seeds = [0]", base.replace("2048", "1"))
    assert main(["sweep", "s.toml"]) == 0
    (result,) = Path("runs/s").glob("*/result.json")
    assert 500 < json.loads(result.read_text())["return_mean"] < 505


def test_a_mistyped_env_is_shown_and_can_be_mended_in_place(capsys):
    write("seeds = [0]", BASE.replace("FrozenLake", "FrozenLak"))
    assert main(["sweep", "s.toml"]) == 1
    assert "Cannot make 'FrozenLak-v1'" in capsys.readouterr().out
    write("seeds = [0]")
    assert main(["sweep", "s.toml"]) == 0
    (run,) = Path("runs/s").glob(results()["base"]["folder"])
    for command, message in (
        (f"sweep s.toml --out {run}", "already holds a run"),
        ("train ppo --config s.toml", "rlkit sweep"),
        ("eval runs/s", str(run)),
    ):
        assert main(command.split()) == 2
        assert message in capsys.readouterr().err


def test_a_search_that_is_killed_leaves_no_process_and_resumes_its_trials():
    rest = "seeds = [0]\ntrials = 3\n[sweep.search]\nalgo.lr = {low = 1e-4, high = 1e-2, log = true}\n"
    write(
        rest + "agent.hidden = [[4], [4, 4]]",
        "checkpoint_every_iterations = 1" + BASE.replace("2048", "20480"),
    )
    with subprocess.Popen([sys.executable, "-m", "rlkit", "sweep", "s.toml"]) as process:
        assert wait_until(lambda: list(Path("runs/s").glob("*/checkpoints/step_*")), 100)
        children = psutil.Process(process.pid).children(recursive=True)
        if sys.platform == "linux":
            shares = [child.cpu_affinity() for child in children if child.ppid() != process.pid]
            assert any(len(share) == 1 for share in shares)
        process.kill()
    assert wait_until(lambda: not any(is_running(child.pid) for child in children), 10)
    assert main(["sweep", "s.toml"]) == 0
    trials = optuna.load_study(study_name="sweep", storage="sqlite:///runs/s/study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 3
    assert any("resumed from" in path.read_text() for path in Path("runs/s").glob("*/output.txt"))
    assert trials[0].value == json.loads(Path("runs/s/trial000-seed0/result.json").read_text())["return_mean"]
    assert len(results()) == 3
    Path("s.toml").write_text(Path("s.toml").read_text().replace("seeds = [0]", "seeds = [0, 1]"))
    assert main(["sweep", "s.toml"]) == 2  # its trials would be ranked by different seeds


@pytest.mark.parametrize(
    ("env", "line", "kind"),
    [
        ("CartPole-v1", "algo.gae_lambda = {low = 0, high = 1}", float),
        ("CartPole-v1", "algo.entropy-coef = {low = 0, high = 1}", float),
        ("CartPole-v1", "horizon = {low = 1e1, high = 1e2}", int),
        ("CartPole-v1", "env_args.max_episode_steps = {low = 1e1, high = 1e2}", int),
        ("Pendulum-v1", "env_args.g = {low = 0, high = 1}", float),
        ("rlkit_envs:Recall-v0", "env_args.length = {low = 1e1, high = 1e2}", int),
        ("MountainCar-v0", "env_args.goal_velocity = {low = 0, high = 0.5}", float),
        ("MountainCar-v0", "env_args.goal_velocity = {low = 0, high = 1, integer = false}", float),
        ("MountainCar-v0", "env_args.goal_velocity = {low = 0.0, high = 1.0, integer = true}", int),
    ],
)
def test_a_range_takes_the_type_of_its_setting(env, line, kind):
    write(f"[sweep.search]\n{line}", BASE.replace("FrozenLake-v1", env))
    (space,) = SweepPlan.read(Path("s.toml")).search.values()
    assert (type(space["low"]), type(space["high"]), space["integer"]) == (kind, kind, kind is int)


def test_a_search_draws_floats_in_a_folder_of_any_name():
    write("seeds = [0]\ntrials = 1\n[sweep.search]\nalgo.gae_lambda = {low = 0, high = 1}")
    out = "a b?c%20#d"
    assert main(["sweep", "s.toml", "--out", out]) == 0
    assert {path.name for path in Path().iterdir()} == {"s.toml", out}
    Path(out, "study.db").rename("study.db")
    (trial,) = optuna.load_study(study_name="sweep", storage="sqlite:///study.db").trials
    assert 0 < trial.params["algo.gae_lambda"] < 1


def test_a_study_goes_on_in_the_type_that_it_began_with(capsys):
    search = (
        "seeds = [0]\ntrials = {}\n[sweep.search]\nenv_args.goal_velocity = {{low = 0, high = 1{}}}".format
    )
    base = BASE.replace("FrozenLake-v1", "MountainCar-v0")
    write(search(1, ", integer = true"), base)
    assert main(["sweep", "s.toml"]) == 0
    write(search(1, ""), base)
    assert main(["sweep", "s.toml"]) == 0
    write(search(2, ", integer = false"), base)
    assert main(["sweep", "s.toml"]) == 0
    assert "began with integers for env_args.goal_velocity" in capsys.readouterr().err


def test_pruning_waits_until_every_env_has_ended_an_episode():
    Path("progress.csv").write_text("steps,even_episodes,return_mean\n10,0,99\n20,0,99\n25,8,1\n45,16,5\n")
    assert returns_so_far(Path(), RunConfig(steps=100)) == {3: 2, 4: 4}


SEARCH = "seeds = [0]\ntrials = 1\n[sweep.search]\nalgo.lr = [1e-3]"


@pytest.mark.parametrize(
    ("rest", "name"),
    [
        *(("", name) for name in ("results.csv", "curves.png", "sweep.json", ".lock")),
        ("", f"{folder_name({})}-seed2/output.txt"),
        (SEARCH, "study.db"),
        (SEARCH, "trial000-seed0/result.json"),
    ],
)
def test_a_users_file_is_refused_before_anything_is_written(rest, name, capsys):
    write(rest)
    (own := Path("paper", name)).parent.mkdir(parents=True)
    own.write_text('{"my": "own"}')
    assert main(["sweep", "s.toml", "--out", "paper"]) == 2
    assert f"write over {Path(name).parts[0]} in paper" in capsys.readouterr().err
    assert [path for path in Path("paper").rglob("*") if path.is_file()] == [own]
    assert own.read_text() == '{"my": "own"}'


def test_what_a_user_puts_in_a_sweeps_folder_later_is_kept_too(capsys):
    write("seeds = [0]")
    Path("runs/s").mkdir(parents=True)
    Path("runs/s/study.db").write_text("a grid has no use for this name")
    assert main(["sweep", "s.toml"]) == 0
    table = Path("runs/s/results.csv")
    table.write_text(noted := table.read_text().replace("folder", "folder,notes"))
    Path("runs/s/curves.png").write_text("my own")
    (run := Path(f"runs/s/{folder_name({})}-seed1")).mkdir()
    (run / "config.toml").write_text("")
    write("seeds = [0, 1]")
    assert main(["sweep", "s.toml"]) == 2
    assert f"write over {run.name}, curves.png, results.csv in" in capsys.readouterr().err
    assert table.read_text() == noted


@pytest.mark.parametrize("name", ["steps-1-random.jsonl", "results.json"])
def test_a_comparison_keeps_a_users_file(name):
    Path(name).write_text("[1]")
    assert main(f"compare random --env CartPole-v1 --manifest {name} --record-steps --out .".split()) == 2
    assert Path(name).read_text() == "[1]"


@pytest.mark.slow
def test_ctrl_c_leaves_no_trial_drawn_that_has_not_begun():
    write("seeds = [0]\ntrials = 99\n[sweep.search]\nalgo.lr = [1e-3]", BASE.replace("2048", "1e9"))
    with subprocess.Popen([sys.executable, "-m", "rlkit", "sweep", "s.toml"]) as process:
        assert wait_until(lambda: list(Path("runs/s").glob("*/progress.csv")), 100)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert list(Path("runs/s").glob("*/checkpoints/step_*"))
    assert (
        len(optuna.load_study(study_name="sweep", storage="sqlite:///runs/s/study.db").trials)
        <= usable_cores()
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGHUP")
def test_a_sweep_from_python_has_its_runs_save_when_the_terminal_closes():
    write("seeds = [0]", BASE.replace("2048", "1e9"))
    program = (
        "from pathlib import Path; from rlkit.experiments.sweep import SweepPlan, sweep; "
        "sweep(SweepPlan.read(Path('s.toml')), Path('s'))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        assert wait_until(lambda: list(Path("s").glob("*/progress.csv")), 100)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 129
    assert list(Path("s").glob("*/checkpoints/step_*"))


@pytest.mark.slow
def test_a_search_prunes_what_does_not_learn():
    base = BASE.replace("FrozenLake-v1", "CartPole-v1").replace("2048", "80000").replace("[8]", "[32]")
    write("seeds = [0]\ntrials = 14\n[sweep.search]\nalgo.lr = {low = 1e-6, high = 3e-3, log = true}", base)
    assert main(["sweep", "s.toml"]) == 0
    study = optuna.load_study(study_name="sweep", storage="sqlite:///runs/s/study.db")
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert study.best_params["algo.lr"] > 5e-5


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("seed = [1]", "Did you mean 'seeds'"),
        ("seeds = 3", "must be a list"),
        ("[sweep.grid]\nalgo.epoch = [1]", "Did you mean 'epochs'"),
        ('[sweep.grid]\n"algo.epochs" = [1, 0]', "epochs must be"),
        ("[sweep.grid]\nmasks = true", "needs a list"),
        ("[sweep.search]\nalgo.gamma = {low = 0.9, high = 2}", "gamma must be"),
        ("[sweep.search]\nalgo.lr = {low = 0, high = 1, log = true}", "a low above 0"),
        ("[sweep.search]\nenv_args.anything = {low = 0, high = 1}", "Add integer = true or integer = false"),
        ("[sweep.search]\nalgo.epochs = {low = 1, high = 4, integer = false}", "takes only integers"),
        ("[sweep.search]\nalgo.lr = {low = 0.5, high = 4, integer = true}", "must be whole"),
    ],
)
def test_a_slip_is_refused_before_any_run(rest, message, capsys):
    write(rest)
    assert main(["sweep", "s.toml"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_sweeps_evaluation_cuts_episodes_at_the_runs_limit():
    write(
        "seeds = [0]",
        "eval_every_steps = 2048\neval_step_limit = 7" + BASE.replace("FrozenLake-v1", "MountainCar-v0"),
    )
    assert main(["sweep", "s.toml"]) == 0
    assert results()["base"]["return_mean"] == "-7"
