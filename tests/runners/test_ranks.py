"""Two real ranks under torchrun, with gloo on loopback."""

import csv
import json
import sys
from pathlib import Path

import pytest

from rlkit.cli.main import main
from tests.toys import ROOT, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def test_two_ranks_are_one_learner():
    result = run([*TORCHRUN, ROOT / "tests/runners/on_two_ranks.py"], ".")
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("all held") == 2


@pytest.mark.slow
def test_the_command_line_writes_one_run_that_resumes_on_any_number_of_ranks():
    train = "train ppo --env CartPole-v1 --steps 4000 --n-envs 4 --run-dir a"
    for command in (train, "resume a --steps 6000"):
        result = run([*TORCHRUN, "-m", "rlkit", *command.split()], ".")
        assert result.returncode == 0, result.stderr[-4000:]
        assert result.stdout.count("on each of 2 ranks") == 1
    assert main(["resume", "a", "--more-steps", "1"]) == 0
    steps = [int(row["steps"]) for row in csv.DictReader(Path("a/progress.csv").read_text().splitlines())]
    assert steps == [*range(1024, 6145, 1024), 6144 + 512]
    assert json.loads(Path("a/summary.json").read_text())["steps"] == steps[-1]
