"""One notebook in a real Jupyter kernel. test_offline.py runs this file."""

import json
import threading

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.offline import is_offline
from tests.toys import is_running, wait_until

assert is_offline()

SAMPLERS = ["SerialSampler", "CpuSampler", "GpuSampler", "AsyncSampler"]
SET_UP = """
import os, pathlib, gymnasium, numpy as np, rlkit

class Walk(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), 1.0, self.t == 4, False, {}

def train(kind, name, quiet=False, **limits):
    with kind(Walk, 2, 16, **({} if kind is rlkit.SerialSampler else {"workers": 1})) as sampler:
        agent = rlkit.ActorCriticAgent(sampler.spec)
        algo = rlkit.PPO(agent, compile=False)
        options = {"eval_every_steps": 64, "eval_episodes": 2, "quiet": quiet}
        rlkit.Runner(sampler, agent, algo, f"runs/{name}", **options).train(**limits)
"""
CELLS = {
    "set up": SET_UP,
    **{name: f"train(rlkit.{name}, {name!r}, steps=96)" for name in SAMPLERS},
    "quiet": "train(rlkit.SerialSampler, 'quiet', quiet=True, steps=96)",
    "plot": "rlkit.plot('runs/SerialSampler')",
    "assigned plot": "figure = rlkit.plot('runs/SerialSampler')",
    "pyplot": "%matplotlib inline\nimport matplotlib.pyplot",
    "plot with pyplot": "rlkit.plot(['runs/SerialSampler', pathlib.Path('runs/CpuSampler')])",
    "interrupted": "train(rlkit.CpuSampler, 'interrupted', until=lambda _: pathlib.Path('training').touch())",
    "afterwards": "print(os.getpid())",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def outputs(folder):
    """Each cell's outputs, while the kernel is still alive."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    client = NotebookClient(notebook, allow_errors=True, kernel_manager_class=KernelManager)

    def interrupt():
        if wait_until((folder / "training").exists, 200):
            client.km.interrupt_kernel()

    threading.Thread(target=interrupt, daemon=True).start()
    with client.setup_kernel(cwd=str(folder)):
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
        yield {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


@pytest.mark.parametrize("name", SAMPLERS)
def test_an_env_from_a_cell_trains_under_one_bar_with_no_warning(outputs, name):
    assert {output.output_type for output in outputs[name]} == {"display_data"}, outputs[name]
    (bar,) = [output.data for output in outputs[name] if "steps/s" in output.data["text/plain"]]
    assert "96 steps | return 4.00 | eval 4.00" in bar["text/html"]
    assert "━" in bar["text/html"]


def test_a_quiet_run_shows_nothing(outputs):
    assert outputs["set up"] == outputs["quiet"] == []


@pytest.mark.parametrize("name", ["plot", "plot with pyplot"])
def test_a_plot_shows_once_and_only_as_a_result(outputs, name):
    shown = [output for output in outputs[name] if "image/png" in output.get("data", {})]
    assert [output.output_type for output in shown] == ["execute_result"], outputs[name]
    assert outputs["assigned plot"] == []


def test_an_interrupt_saves_and_leaves_no_worker(outputs, folder):
    errors = [output.ename for output in outputs["interrupted"] if output.output_type == "error"]
    assert errors == ["KeyboardInterrupt"]
    assert json.loads((folder / "runs/interrupted/summary.json").read_text())["stop_reason"] == "SIGINT"
    assert list((folder / "runs/interrupted/checkpoints").iterdir())
    workers = {int(path.stem) for path in folder.glob("*.pid")} - {int(outputs["afterwards"][-1].text)}
    assert len(workers) == 4
    assert not any(map(is_running, workers))
