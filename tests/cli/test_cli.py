import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import torch

from rlkit import Runner, evaluate, load_policy
from rlkit.cli import doctor
from rlkit.config.tables import read_config
from rlkit.key_values import env_args_as_text, parse_env_args
from tests.toys import Counter, parts, run, wait_until, weights

RLKIT = [sys.executable, "-m", "rlkit"]


def same_weights(*runs):
    return torch.equal(*(weights(load_policy(folder).agent) for folder in runs))


def test_train_then_eval(rlkit):
    line = "train ppo --env FrozenLake-v1 --env-args map_name=8x8 --env-args is_slippery=false"
    line += " --steps 1e2 --horizon 1_6"
    assert rlkit(f"{line} --run-dir a --algo.lr 1e-2 --agent.hidden 8 4 --algo.no-normalize-rewards")[0] == 0
    config = tomllib.loads(Path("a/config.toml").read_text())
    assert (config["steps"], config["horizon"], config["agent"]["hidden"]) == (100, 16, [8, 4])
    assert (config["algo"]["lr"], config["algo"]["normalize_rewards"]) == (0.01, False)

    code, out, _ = rlkit("eval a --episodes 9 --seed 5 --stochastic --json --env-args max_episode_steps=30")
    env_args = {"map_name": "8x8", "is_slippery": False, "max_episode_steps": 30}
    expected = evaluate(load_policy("a"), "FrozenLake-v1", 9, seed=5, stochastic=True, env_args=env_args)
    assert code == 0
    assert (
        json.loads(out).items()
        >= (
            {"lengths": expected.lengths, "returns": expected.returns}
            | {"episodes": 9, "return_std": expected.return_std}
        ).items()
    )
    assert "mean return 0.00" in rlkit("eval a --episodes 2")[1]

    rlkit("train --config a/config.toml --env-args is_slippery=true --run-dir b")
    assert read_config(Path("b/config.toml"))[1].env_args == {
        "map_name": "8x8",
        "is_slippery": True,
    }


@pytest.mark.parametrize("mode", ["cpu", "gpu", "async --inference server"])
def test_config_reruns_a_run_whose_seed_was_drawn(rlkit, mode):
    rlkit(
        f"train ppo --env Taxi-v4 --steps 2000 --mode {mode} --algo.clip-range linear:.3:.1:2e3 --run-dir a"
    )
    assert rlkit("train ppo --config a/config.toml --run-dir b")[0] == 0
    assert same_weights("a", "b")
    assert Path("a/config.toml").read_text() == Path("b/config.toml").read_text()
    assert rlkit("train --config a/config.toml --run-dir c --mode serial --seed 1")[0] == 0
    assert load_policy("c").agent.seed == 1


def test_config_reruns_a_run_from_python(rlkit):
    Runner(*parts("CartPole-v1", agent={"seed": 4}, algo={"seed": 5, "minibatch_size": 9}), "a").train(
        steps=100
    )
    assert rlkit("train --config a/config.toml --run-dir b")[0] == 0
    assert same_weights("a", "b")


def test_a_run_on_a_python_factory_says_what_it_needs(rlkit):
    Runner(*parts(lambda: Counter()), "a").train(steps=1)
    assert "came from Python code" in rlkit("train --config a/config.toml")[2]
    assert "--env" in rlkit("eval a")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train pop --env Taxi-v4 --steps 1", "Did you mean 'ppo'"),
        ("train --env Taxi-v4 --steps 1", "Name the algorithm"),
        ("train ppo --steps 1", "--env"),
        ("train ppo --env Taxi-v4", "--steps"),
        ("train ppo --env Taxi-v3 --steps 1", "Taxi-v4"),
        ("train ppo --env Taxi-v4 --steps 1.5", "not a whole number"),
        ("train ppo --env Taxi-v4 --steps 0", "at least 1"),
        ("train ppo --env Taxi-v4 --steps 1 --algo.lrr 1", "--algo.lr"),
        ("train ppo --env Taxi-v4 --steps 1 --algo.gamma 2", "from 0 to 1"),
        ("train ppo --env Taxi-v4 --steps 1 --workers 2", "--mode cpu"),
        ("train ppo --env Taxi-v4 --steps 1 --device cuda:99", "not there"),
        ("train ppo --env Taxi-v4 --steps 1 --horizon 1e12", "What would fit"),
        ("train ppo --env Taxi-v4 --steps 1 --env-args rainy", "KEY=VALUE"),
        (
            "train ppo --env Taxi-v4 --steps 1 --env-args rainy=1 --mode cpu",
            "unexpected keyword argument 'rainy'",
        ),
        ("train ppo --env Taxi-v4 --steps 1 --run-dir /dev/null/run", "Cannot make the run folder"),
        ("train ppo --env Taxi-v4 --steps 1 --env-args a=[b]", "neither Python nor JSON"),
        ("train ppo --env Taxi-v4 --steps 1 --vectorized", "no vector env"),
        ("train ppo --env Taxi-v4 --steps 1 --inference server", "--mode async"),
        ("train ppo --config nowhere.toml", "Cannot read"),
        ("eval nowhere", "not a folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_leaves_nothing(rlkit, line, message):
    code, _, err = rlkit(line)
    assert code == 2
    assert message in err
    assert "Traceback" not in err
    assert not os.listdir()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 1", "Did you mean 'steps'"),
        ("[algo]\nlearning = 1", r"[algo] setting 'learning'"),
        ("steps = 'many'", "steps must be a whole number"),
        ("env = Taxi-v4", "line 1"),
        ("algo = 'ppo'", "expected a table"),
    ],
)
def test_a_bad_config_is_explained(rlkit, text, message):
    Path("c.toml").write_text(text)
    code, _, err = rlkit("train ppo --config c.toml")
    assert code == 2
    assert message in err


def test_a_config_as_people_type_and_save_it():
    Path("c.toml").write_bytes("\ufeffsteps = 1e3\r\nn-envs = 2\r\n[env_args]\r\nname = '4'\r\n".encode())
    _, config = read_config(Path("c.toml"), {"algorithm": "ppo"})
    assert (config.steps, config.n_envs, config.env_args) == (1000, 2, {"name": "4"})


def test_env_args_keep_their_types():
    env_args = parse_env_args(
        ["a=1", "b=False", "c=true", "d=4x4", "e=(1, 2)", "f=None", "g=x=y", "h='1'", "i="]
    )
    assert env_args == dict(
        zip("abcdefghi", [1, False, True, "4x4", (1, 2), None, "x=y", "1", ""], strict=True)
    )
    assert parse_env_args(env_args_as_text(env_args)) == env_args
    assert parse_env_args(["a=-inf", "b=[true, null]"]) == {"a": -float("inf"), "b": [True, None]}
    assert env_args_as_text({"a": object()}) is None


def test_an_env_in_the_current_folder_and_its_failure(tmp_path):
    Path("mine.py").write_text(
        "import gymnasium\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv):\n"
        "    def __init__(self, divisor=1): print('hello'); super().__init__(); self.divisor = divisor\n"
        "    def step(self, action): 1 / self.divisor; return super().step(action)\n"
        "gymnasium.register('Mine-v0', Mine, max_episode_steps=20)\n"
    )
    command = [str(Path(sys.executable).with_name("rlkit"))]
    train = [*command, "train", "ppo", "--env", "mine:Mine-v0", "--steps", "1", "--mode", "cpu"]
    assert run([*train, "--run-dir", "a"], tmp_path).returncode == 0
    assert json.loads(run([*command, "eval", "a", "--json"], tmp_path).stdout)["episodes"] == 100
    failed = run([*train, "--env-args", "divisor=0"], tmp_path)
    assert failed.returncode == 1
    assert 'mine.py", line 5' in failed.stderr


@pytest.mark.parametrize(
    ("number", "mode"),
    [(signal.SIGINT, "gpu"), (signal.SIGTERM, "serial"), (signal.SIGTERM, "cpu"), (signal.SIGTERM, "async")],
)
def test_a_signal_to_the_whole_job_saves_and_exits(number, mode):
    Path("slow.py").write_text(
        "import gymnasium, time\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Slow(CartPoleEnv):\n"
        "    def step(self, action): time.sleep(0.1); return super().step(action)\n"
        "gymnasium.register('Slow-v0', Slow)\n"
    )
    command = [
        *RLKIT,
        *f"train ppo --env slow:Slow-v0 --steps 1e9 --horizon 2 --mode {mode} --run-dir a".split(),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert wait_until(Path("a/progress.csv").exists, 100)
        for member in (process, *psutil.Process(process.pid).children(recursive=True)):
            member.send_signal(number)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 128 + number
    summary = json.loads(Path("a/summary.json").read_text())
    assert summary["stop_reason"] == number.name
    assert Path(f"a/checkpoints/step_{summary['steps']:010d}").exists()


def test_debug_is_serial_and_synchronous(rlkit, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    assert (
        rlkit(
            "train ppo --env Taxi-v4 --steps 1 --mode async --workers 2 --algo.compile --debug --run-dir a"
        )[0]
        == 0
    )
    _, config = read_config(Path("a/config.toml"))
    assert (config.mode, config.algo.compile, os.environ["CUDA_LAUNCH_BLOCKING"]) == ("serial", False, "1")
    assert "Traceback" in rlkit("train ppo --env Taxi-v3 --steps 1 --debug")[2]


def test_auto_says_which_device_it_took(rlkit):
    assert "on cpu (auto: " in rlkit("train ppo --env CartPole-v1 --steps 1")[1]


def test_a_vector_env_by_id_trains_and_evaluates(rlkit):
    assert rlkit("train ppo --env rlkit_envs:ConnectFour-v0 --steps 1 --mode gpu --run-dir a")[0] == 0
    assert set(json.loads(rlkit("eval a --episodes 20 --json")[1])["returns"]) <= {-1, 0, 1}


def test_doctor(rlkit):
    code, out, _ = rlkit("doctor")
    assert code == 0
    assert all(
        word in out for word in (torch.__version__, "usable cores", "RAM", "ok, matmul and convolution")
    )
    assert "CPU build" in doctor.why_no_cuda(None, has_driver=True)
    assert "too old for CUDA 13.0" in doctor.why_no_cuda("13.0", has_driver=True)
    assert "architecture" in doctor.likely_cause("CUDA error: no kernel image is available for execution")
