"""examples/ray_tune.py, broken off and restored."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ray.tune import PlacementGroupFactory

from rlkit import UsageError, load_policy
from rlkit.experiments.ray_tune import Trainable
from tests.offline import is_offline
from tests.toys import ROOT, run, wait_until

assert is_offline(), "Run this through tests/offline.py"
EXAMPLE = ROOT / "examples/ray_tune.py"


def test_checkpoints_stop_and_restore():
    source = (
        EXAMPLE.read_text()
        .replace("[1e-5, 3e-4, 1e-3, 3e-3]", "[1e-3]")
        .replace("ITERATIONS = 22", "ITERATIONS = 12")
    )
    Path("brief.py").write_text(source.replace('"steps_per_iteration": 1_000', '"steps_per_iteration": 256'))
    with subprocess.Popen([sys.executable, "brief.py"]) as first:
        has_saved = wait_until(lambda: list(Path().glob("runs/ray_tune/*/checkpoint_*/progress.csv")), 100)
        first.send_signal(signal.SIGINT)
    assert has_saved
    (trial,) = {path.parent for path in Path().glob("runs/ray_tune/*/checkpoint_*")}
    assert len(list(trial.glob("checkpoint_*"))) < 3
    result = run([sys.executable, "brief.py"], ".")
    assert result.returncode == 0, result.stderr

    rows = [json.loads(line) for line in (trial / "result.json").read_text().splitlines()]
    assert (rows[-1]["training_iteration"], rows[-1]["steps"]) == (12, 12 * 256)
    assert rows[-1]["iterations_since_restore"] in (2, 7)
    checkpoints = sorted(trial.glob("checkpoint_*"))
    saved = [json.loads(next(path.glob("*/*/meta.json")).read_text())["steps"] for path in checkpoints]
    assert saved == [5 * 256, 10 * 256, 12 * 256]
    assert all(load_policy(path).act([0, 0, 0, 0]) in (0, 1) for path in checkpoints)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"max_seconds": 5}, "takes only steps"),
        ({"tensorboard": True}, "Leave out tensorboard"),
        ({"eval_every_steps": 300}, "must divide steps_per_iteration, which is 5,000"),
    ],
)
def test_what_a_trial_cannot_do_is_refused(setting, message):
    with pytest.raises(UsageError, match=message):
        Trainable({"algorithm": "ppo", "env": "CartPole-v1", **setting})


@pytest.mark.parametrize(("asked", "visible"), [({"CPU": 1}, ""), ({"CPU": 1, "GPU": 0.5}, "3")])
def test_a_trial_sees_a_gpu_only_if_it_asked_for_one(asked, visible, monkeypatch):
    class Placed(Trainable):
        trial_resources = PlacementGroupFactory([asked])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    config = {"algorithm": "ppo", "env": "CartPole-v1"}
    Placed(config)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
    if not visible:
        with pytest.raises(UsageError, match="asked Tune for no GPU"):
            Placed(config | {"device": "cuda"})


def test_the_return_is_held_back_until_every_env_has_ended_an_episode():
    config = {"algorithm": "ppo", "env": "CartPole-v1", "seed": 0, "horizon": 16, "steps_per_iteration": 128}
    trial = Trainable(config)
    results = [trial.step() for _ in range(10)]
    trial.cleanup()
    assert results[0]["episodes"] > results[0]["even_episodes"] == 0
    assert math.isnan(results[0]["return_mean"])
    assert results[-1]["return_mean"] > 8


@pytest.mark.slow
def test_the_example_learns():
    result = run([sys.executable, EXAMPLE], ".")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split("Mean return")[-1].split()[-1]) > 150
