"""Long learning runs and whole installations. `make test-slow` runs them."""

import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.toys import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(("env", "steps", "bar"), [("Taxi-v4", 300_000, 7.5), ("CartPole-v1", 100_000, 475)])
@pytest.mark.parametrize(("mode", "allowance"), [("serial", 1), ("async", 1.25)])
def test_the_defaults_learn(tmp_path, env, steps, bar, seed, mode, allowance):
    rlkit = [sys.executable, "-m", "rlkit"]
    train = f"train ppo --env {env} --steps {steps * allowance} --mode {mode} --seed {seed} --run-dir run"
    run([*rlkit, *train.split()], tmp_path)
    episodes = "1000" if env == "Taxi-v4" else "100"
    mean = json.loads(run([*rlkit, "eval", "run", "--json", "--episodes", episodes], tmp_path).stdout)[
        "return_mean"
    ]
    print(f"{env}, {mode}, seed {seed}: {mean:.2f}")
    if (env, seed) == ("CartPole-v1", 2) and 150 < mean < bar:
        pytest.xfail("A known weakness of the defaults, which docs/benchmarks.md describes.")
    assert mean >= bar


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_clone(tmp_path, source):
    """Of the last commit."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", ROOT, "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", "clone"], check=True)
        (requirement,) = tmp_path.glob("dist/*.whl")
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    subprocess.run(["venv/bin/pip", "install", "-c", ROOT / "constraints.txt", requirement], check=True)
    train = "venv/bin/rlkit train ppo --preset search-and-clear --steps 2000 --mode cpu --run-dir run"
    result = run(train.split(), tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "run/summary.json").exists()


# Between them, these use every dependency that has a floor.
ON_THE_LOWEST_VERSIONS = [
    "tests/adapters/test_envs.py",
    "tests/adapters/test_masks.py",
    "tests/algos/test_ppo.py",
    "tests/buffers",
    "tests/cli",
    "tests/experiments",
    "tests/replay",
    "tests/runners/test_checkpoints.py",
    "tests/runners/test_runner.py",
]


@pytest.mark.timeout(3600)
def test_the_lowest_declared_versions_work(tmp_path):
    """Old releases have wheels only for old Pythons, so run this on the lowest that rlkit supports.

    Another torch is gigabytes to fetch, so its floor is taken only with RLKIT_LOWEST_TORCH=1.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = "compress", "export", "play", "sweep", "tensorboard"
    declared = itertools.chain(project["dependencies"], *(extras[name] for name in wanted))
    lowest = [requirement.replace(">=", "==") for requirement in declared]
    if os.environ.get("RLKIT_LOWEST_TORCH") != "1":
        installed = importlib.metadata.version("torch").partition("+")[0]
        lowest = [f"torch=={installed}" if pin.startswith("torch==") else pin for pin in lowest]
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    for_tests = [each for each in extras["dev"] if each.startswith(("gym", "pytest"))]
    subprocess.run([python, "-m", "pip", "install", "--editable", ROOT, *lowest, *for_tests], check=True)
    tests = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *ON_THE_LOWEST_VERSIONS]
    assert subprocess.run(tests, cwd=ROOT).returncode == 0
