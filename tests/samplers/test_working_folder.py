"""An env that changes the working folder keeps its own, and the user keeps theirs."""

import copy
import os
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlkit import PPO, ActorCriticAgent, EnvError, Runner, SerialSampler, evaluate
from rlkit.cli.main import main
from tests.toys import Counter


class Simulator(Counter):
    """Moves into a scratch folder in the call named `when`, and needs its file from then on."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, when="constructor", length=3, render_mode=None):
        super().__init__(length)
        self.when, self.scratch, self.render_mode = when, None, render_mode
        self.work("constructor")

    def work(self, call):
        if call == self.when and not self.scratch:
            self.scratch = tempfile.mkdtemp()
            os.chdir(self.scratch)
            Path("model").touch()
        assert not self.scratch or Path("model").exists()

    def reset(self, **options):
        self.work("reset")
        return super().reset(**options)

    def step(self, action):
        self.work("step")
        return super().step(action)

    def render(self):
        self.work("render")
        return np.zeros((4, 4, 3), np.uint8)

    def close(self):
        self.work("close")
        if self.scratch:
            Path(self.scratch, "model").unlink()
            Path(self.scratch).rmdir()


gymnasium.register("MovingSimulator-v0", Simulator)


@pytest.mark.parametrize("when", ["constructor", "reset", "step", "close"])
def test_a_run_with_stages_and_evaluation_stays_where_the_user_is(when, tmp_path):
    options = {"stages": [{"env_args": {"length": 2}, "steps": 8}], "eval_every_steps": 8, "quiet": True}
    for iterations in 2, 4:
        with SerialSampler(Simulator, 1, 8, env_args={"when": when}) as sampler:
            agent = ActorCriticAgent(sampler.spec)
            runner = Runner(sampler, agent, PPO(agent), "run", resume=iterations > 2, **options)
            assert runner.train(iterations=iterations)["steps"] == 8 * iterations
        assert Path.cwd() == tmp_path
    assert (tmp_path / "run/summary.json").exists()


def test_stop_runs_in_the_users_folder(tmp_path):
    seen = set()
    with SerialSampler(Simulator, 1, 8) as sampler:
        sampler.collect(ActorCriticAgent(sampler.spec), stop=lambda: seen.add(Path.cwd()))
    assert seen == {tmp_path}


@pytest.mark.parametrize("when", ["constructor", "reset", "step"])
def test_on_step_runs_in_the_users_folder_and_renders_in_the_envs(when, tmp_path):
    def on_step(env, step):
        np.save(f"{step['seed']}-{step['step']}", env.render())

    evaluate("random", lambda: Simulator(when, length=2), 2, on_step=on_step)
    assert sorted(os.listdir()) == ["0-1.npy", "0-2.npy", "1-1.npy", "1-2.npy"]
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize(
    "policy", [lambda _: int(Path("action").read_text()), lambda _, env: copy.deepcopy(env).step(0)[1] % 2]
)
def test_a_plain_policy_finds_the_users_files_or_the_envs_if_it_looks_ahead(policy):
    Path("action").write_text("1")
    assert evaluate(policy, Simulator, 1).returns == [6]


def test_the_user_is_back_after_a_failure(tmp_path):
    def broken():
        os.chdir(tmp_path.parent)
        raise RuntimeError("no licence")

    for start in (lambda: SerialSampler(broken), lambda: evaluate("random", broken)):
        with pytest.raises(EnvError, match="no licence"):
            start()
        assert Path.cwd() == tmp_path


def test_the_commands_write_where_the_user_is(tmp_path):
    for line in (
        "train ppo --env MovingSimulator-v0 --n-envs 2 --iterations 1 --run-dir run",
        "compare run random --episodes 2 --out compared --record-steps",
        "play run --out played.gif",
        "record run --episodes 2 --out recorded",
    ):
        assert main(line.split()) == 0
    assert sorted(os.listdir(tmp_path)) == ["compared", "played.gif", "recorded", "run"]
    assert len(os.listdir(tmp_path / "compared")) == 5
