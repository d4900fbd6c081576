"""`RaySampler` on the local Ray that it starts itself."""

import os
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import ray
import torch

from rlkit import PPO, ActorCriticAgent, EnvError, RaySampler, Runner, WorkerError, start_ray
from rlkit.cli.main import main
from tests.algos import test_matrix
from tests.games.toys import TIC_TAC_TOE
from tests.offline import is_offline
from tests.samplers import test_users_code
from tests.toys import ROOT, Counter, Jobs, Masked, failing, script, weights

assert is_offline(), "Run this through tests/offline.py"


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    os.environ["PYTHONPATH"] = str(ROOT)  # for the toy envs
    start_ray()
    yield
    ray.shutdown()


def collect(env, stop=None, **options):
    with RaySampler(env, 2, 8, seed=0, workers=2, **options) as sampler:
        return sampler.collect(ActorCriticAgent(sampler.spec), stop)


def test_the_head_has_a_home_that_stops_metadata_requests_and_workers_have_the_users():
    (head,) = (
        p for p in psutil.Process().children(recursive=True) if "dashboard.py" in " ".join(p.cmdline())
    )
    assert head.environ()["HOME"] != str(Path.home())
    assert Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == str(Path.home())
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("names", test_matrix.FAMILIES.values())
def test_every_algorithm(names, overlap):
    test_matrix.test_every_algorithm_learns_in_every_mode_at_its_replay_ratio(
        lambda env: RaySampler(env, 4, 8, seed=0, workers=1, overlap=overlap), names
    )


def test_resume_is_exact():
    def train(folder, iterations, resume=False):
        with RaySampler(Masked, 4, 8, seed=0) as sampler:
            agent = ActorCriticAgent(sampler.spec, seed=0, recurrent="gru")
            Runner(sampler, agent, PPO(agent), folder, resume=resume).train(iterations=iterations)
        return weights(agent)

    train("broken", 2)
    assert torch.equal(train("broken", 4, resume=True), train("whole", 4))


def test_the_command_line():
    command = "train ppo --env Taxi-v4 --mode ray --overlap --iterations 3 --run-dir a"
    assert main(command.split()) == 0
    assert main(["resume", "a", "--more-steps", "1", "--mode", "serial"]) == 0


def test_the_head_outlives_a_signal_to_the_whole_job_and_an_envs_program_does_not():
    def end_a_program(*_):
        program = subprocess.Popen(["sleep", "99"])
        program.terminate()
        assert program.wait(20) == -signal.SIGTERM

    family = psutil.Process().children(recursive=True)
    head = [process for process in family if process.name() in ("gcs_server", "raylet")]
    for process in head:
        process.send_signal(signal.SIGTERM), process.send_signal(signal.SIGUSR1)
    assert collect(lambda: Counter(change=end_a_program)).steps == 16
    assert [process.status() != psutil.STATUS_ZOMBIE for process in head] == [True, True]


def test_an_env_stays_on_the_thread_that_made_it():
    def bound():
        database = sqlite3.connect(":memory:")
        return Counter(change=lambda *_: database.execute("select 1") and time.sleep(0.1))

    with RaySampler(bound, 1, 8, seed=0) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        assert all(sampler.collect(agent).steps for _ in range(4))


def test_ids_pools_and_globals_from_under_the_main_guard(tmp_path):
    command = script(tmp_path, test_users_code.SOURCE.replace("CpuSampler", "RaySampler"))
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["{30.0}", "{20.0}", "[30.0]", "[40.0]"]


def test_an_env_that_raises_or_sticks_is_named():
    with pytest.raises(EnvError, match=r"env 1 .* in step 2 .*ZeroDivisionError"):
        collect(failing(1, 2, lambda _: 1 / 0))
    with pytest.raises(EnvError, match=r"env 1 .* in step, .*stuck for over 2 s"):
        collect(failing(1, 2, lambda _: time.sleep(99)), timeout=2)


def test_envs_that_keep_killing_their_actor_end_the_run():
    with pytest.raises(WorkerError, match="died 4 times"):
        collect(lambda: Counter(change=lambda *_: os._exit(1)))


def test_a_replacement_actor_gets_what_was_set():
    with RaySampler(Jobs, 2, 8, seed=0, workers=2, overlap=True) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        sampler.collect(agent)
        sampler.set_attr("level", [4, 5])
        os.kill(sampler.call("process")[1], signal.SIGKILL)
        assert any([sampler.collect(agent).failures for _ in range(2)])  # noqa: C419
        assert sampler.get_attr("level") == (4, 5)
        assert sampler.get_attr("first_level") == (1, 5)


def test_stop_cuts_a_slow_batch_short():
    def has_stepped():
        return Path("stepped").exists()

    mark = Path("stepped").absolute()
    assert (
        0 < collect(lambda: Counter(change=lambda *_: mark.touch() or time.sleep(1)), has_stepped).steps < 8
    )


def test_a_league_plays_in_the_actors():
    with RaySampler(TIC_TAC_TOE, 4, 16, seed=0, workers=2) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        sampler.set_opponents({"past": agent}, {"past": 1, "self": 1})
        batch = sampler.collect(agent)
    assert {episode.info.get("opponent") for episode in batch.episodes} == {"past", None}
    assert {1, -1} <= set(batch.reward[batch.terminated])
