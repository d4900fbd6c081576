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
from rlkit.experiments.sweep_plan import SweepPlan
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


def test_a_range_takes_the_type_of_its_setting():
    write("[sweep.search]\nalgo.gae_lambda = {low = 0, high = 1}\nhorizon = {low = 1e1, high = 1e2}")
    assert [type(space["low"]) for space in SweepPlan.read(Path("s.toml")).search.values()] == [float, int]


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
    ],
)
def test_a_slip_is_refused_before_any_run(rest, message, capsys):
    write(rest)
    assert main(["sweep", "s.toml"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
