import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from rlkit import ProgressBar
from tests.toys import script

RLKIT = [sys.executable, "-m", "rlkit"]
CHATTY = """
from gymnasium import register
from gymnasium.envs.classic_control import CartPoleEnv
import sys
class Chatty(CartPoleEnv):
    def step(self, action):
        print("\\u8a66", flush=True), print("\\u8a66", file=sys.stderr)
        return super().step(action)
register("Chatty-v0", Chatty)
"""
needs_a_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def closed_terminal():
    master, terminal = os.openpty()
    os.close(master)
    return terminal


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


def exit_code(command, sink):
    buffered = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with open(sink(), "wb") as file:
        return subprocess.run(command, stdout=file, stderr=file, env=buffered, check=False).returncode


def reason(run="run"):
    return json.loads(Path(run, "summary.json").read_text())["stop_reason"]


@pytest.mark.parametrize(
    ("sink", "mode"),
    [
        (closed_pipe, "cpu"),
        (closed_terminal, "serial"),
        pytest.param(full_disk, "serial", marks=needs_a_full_disk),
    ],
)
def test_output_that_cannot_be_written_ends_nothing(sink, mode):
    Path("chatty.py").write_text(CHATTY)
    words = f"train ppo --env chatty:Chatty-v0 --iterations 2 --horizon 8 --mode {mode} --run-dir run"
    assert (exit_code([*RLKIT, *words.split()], sink), reason()) == (0, "iterations")


def test_nor_from_python_with_warnings(tmp_path):
    source = """
        from rlkit import Runner
        from tests.toys import Counter, parts
        Runner(*parts(Counter), "run").train(iterations=1)
        Runner(*parts(Counter), "run", resume=True).train(iterations=2)  # warns of envs that do not replay
    """
    assert (exit_code(script(tmp_path, source), closed_pipe), reason()) == (0, "iterations")


def test_a_mistake_keeps_its_exit_code():
    assert exit_code([*RLKIT, "resume", "nowhere"], closed_pipe) == 2


def test_streams_that_were_closed_from_the_start(rlkit, monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, None)
    assert rlkit("train ppo --env CartPole-v1 --steps 1 --horizon 8 --run-dir run")[0] == 0
    assert rlkit("resume nowhere")[0] == 2


def test_a_character_that_the_encoding_lacks_is_escaped(rlkit, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert rlkit("train ppo --env CartPole-v1 --steps 1 --horizon 8 --run-dir é試")[0] == 0
    assert b"\xe9\\u8a66" in written.getvalue()


@needs_a_full_disk
def test_results_that_did_not_fit_on_the_disk_are_a_failure(rlkit, monkeypatch):
    rlkit("train ppo --env CartPole-v1 --steps 1 --horizon 8 --run-dir run")
    for sink, code in ((closed_pipe, 0), (full_disk, 1)):
        with open(sink(), "w") as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", file)
            assert rlkit("eval run --episodes 1 --json")[0] == code


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_bar_on_a_console_of_your_own_outlasts_its_pipe(on_terminal):
    with open(closed_pipe(), "w") as file:
        console = Console(file=file, force_terminal=on_terminal, force_interactive=on_terminal, _environ={})
        with ProgressBar(10, console) as bar:
            bar.log({"steps": 5, "steps_per_second": 1.0, "return_mean": 7.5})
    assert isinstance(console.file.error, BrokenPipeError)
