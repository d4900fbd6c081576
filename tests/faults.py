"""`make faults`: kill training with SIGKILL at random moments, in every mode, and resume it each time.

A checkpoint is saved after every batch, and every other kill is aimed at the middle of one. Then each
mode's processes all get a storm of stopping signals, through which the run must save.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import tyro

from rlkit.checkpoints import contents, store
from rlkit.system import signals
from tests.toys import is_running, wait_until

RLKIT = [sys.executable, "-m", "rlkit"]
MODES = [
    "serial",
    "cpu --workers 2",
    "gpu --workers 2",
    "async --inference workers",
    "async --inference server",
]


def latest(run):
    return max((path.name for path in store.listed(run / "checkpoints")), default="")


def kill_once(command, run, rng, in_a_save):
    """Whether the kill left a checkpoint half written or half removed."""

    def is_saving():
        return any((run / "checkpoints").glob(".*.partial"))

    before = latest(run)
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        try:
            assert wait_until(lambda: latest(run) > before or process.poll() is not None, 120)
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            time.sleep(rng.uniform(0, 0.2))
            if in_a_save:
                assert wait_until(lambda: is_saving() or process.poll() is not None, 60, pause=0)
                time.sleep(rng.uniform(0, 0.001))
        finally:
            process.kill()
        code = process.wait()
        errors.seek(0)
        said = errors.read()
    assert code == -9, f"it ended by itself: {said}"
    assert "damaged" not in said, said
    assert wait_until(lambda: not any(is_running(child.pid) for child in family), 10), "a process was left"
    return is_saving()


def storm(mode, seed, folder):
    rng, run = random.Random(f"{seed} {mode}"), folder / f"storm {mode}"
    command = [*RLKIT, *f"train ppo --env Taxi-v4 --steps 1e9 --mode {mode} --run-dir".split(), run]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            assert wait_until((run / "progress.csv").exists, 120)
            family = [process, *psutil.Process(process.pid).children(recursive=True)]
            sent, deadline = 0, time.monotonic() + 60
            while process.poll() is None and time.monotonic() < deadline:
                number, sent = rng.choice(signals.STOPPING), sent + 1
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.send_signal(number)
                time.sleep(rng.uniform(0, 0.005))
        finally:
            process.kill()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["stop_reason"].startswith("SIG")
    assert contents.Checkpoint.read(run).meta["steps"] == summary["steps"]
    print(f"{mode}: saved through {sent} signals", flush=True)


def outcome(run):
    with (run / "progress.csv").open() as file:
        rows = [
            {key: value for key, value in row.items() if "second" not in key} for row in csv.DictReader(file)
        ]
    return contents.Checkpoint.read(run).state["agent"], rows


def torment(mode, kills, seed, folder):
    rng, run, calm = random.Random(f"{seed} {mode}"), folder / mode.replace(" ", ""), folder / f"calm {mode}"
    # The two runs have other lengths, so the defaults that depend on the length are fixed here.
    train = [*RLKIT, *f"train ppo --env Taxi-v4 --seed 0 --horizon 128 --algo.lr 3e-4 --mode {mode}".split()]
    command = [*train, "--steps", "1e9", "--checkpoint-every-iterations", "1", "--run-dir", run]
    mid_save = 0
    for kill in range(kills):
        mid_save += kill_once(command, run, rng, in_a_save=kill % 2)
        command = [*RLKIT, "resume", run]
    subprocess.run([*command, "--more-steps", "2000"], check=True, capture_output=True)

    weights, rows = outcome(run)
    assert [int(row["iteration"]) for row in rows] == list(range(1, len(rows) + 1))
    verdict = "its log has every batch once"
    if not mode.startswith("async"):
        subprocess.run(
            [*train, "--steps", rows[-1]["steps"], "--run-dir", calm], check=True, capture_output=True
        )
        calm_weights, calm_rows = outcome(calm)
        assert all(torch.equal(weights[name], calm_weights[name]) for name in weights)
        assert rows == calm_rows
        verdict = "weights and log equal an unbroken run's"
    print(f"{mode}: {kills} kills ({mid_save} in a save) and {kills} good resumes; {verdict}", flush=True)


def main(kills: int = 100, seed: int = 0) -> None:
    shared_before = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda mode: torment(mode, kills // len(MODES), seed, Path(folder)), MODES))
        list(pool.map(lambda mode: storm(mode, seed, Path(folder)), MODES))
    assert set(os.listdir("/dev/shm")) <= shared_before, "shared memory was left"
    print("No process and no shared memory was left.")


if __name__ == "__main__":
    tyro.cli(main)
