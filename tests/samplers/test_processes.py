import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rlkit import ActorCriticAgent, AsyncSampler, CpuSampler, EnvError, UsageError, WorkerError
from tests.conftest import WITH_WORKERS
from tests.toys import (
    NESTED,
    Counter,
    Sampled,
    arrays_of,
    failing,
    first_batch,
    is_running,
    run,
    script,
    wait_until,
)


def leaving_its_pid(make):
    folder = Path.cwd()

    def factory():
        (folder / f"{os.getpid()}.pid").touch()
        return make()

    return factory


def pids():
    return [int(path.stem) for path in Path.cwd().glob("*.pid")]


def test_lambdas_and_nested_observations(both_platforms, parallel):
    with parallel(lambda: Sampled(NESTED), 4, 16, seed=0) as sampler:
        batch = sampler.collect(ActorCriticAgent(sampler.spec, seed=0))
    for ours, theirs in zip(arrays_of(batch), arrays_of(first_batch(lambda: Sampled(NESTED))), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_an_exception_comes_with_env_index_and_traceback(make_sampler):
    def divide_by_zero(_):
        return 1 / 0

    sampler = make_sampler(failing(2, 4, divide_by_zero))
    with pytest.raises(EnvError, match=r"env 2 .* step 4 .*ZeroDivisionError") as error:
        sampler.collect(ActorCriticAgent(sampler.spec))
    assert "in divide_by_zero" in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("fault", "told"),
    [(lambda _: signal.raise_signal(signal.SIGSEGV), "SIGSEGV"), (lambda _: os._exit(3), "code 3")],
)
def test_a_death_comes_with_env_index_and_signal(parallel, fault, told):
    sampler = parallel(leaving_its_pid(failing(3, 2, fault)), 4, workers=2, seed=0)
    with pytest.raises(EnvError, match=rf"env 3 .*the worker of envs (2 to|1 and) 3.*{told}"):
        sampler.collect(ActorCriticAgent(sampler.spec))
    assert [is_running(pid) for pid in pids()] == [False, False]


def test_a_worker_killed_between_batches_is_reported(parallel):
    sampler = parallel(leaving_its_pid(Counter), 2, workers=1)
    os.kill(pids()[0], signal.SIGKILL)
    with pytest.raises(WorkerError, match=r"envs 0 (to|and) 1.*SIGKILL"):
        sampler.collect(ActorCriticAgent(sampler.spec))


def test_stuck_in_step(make_sampler):
    sampler = make_sampler(failing(1, 2, lambda _: time.sleep(999)), timeout=1)
    with pytest.raises(EnvError, match=r"env 1 .* in step.*stuck for over 1 s.*timeout"):
        sampler.collect(ActorCriticAgent(sampler.spec))


def test_stuck_in_the_constructor(make_sampler):
    with pytest.raises(EnvError, match=r"env 0 .*its constructor.*stuck"):
        make_sampler(lambda: time.sleep(999), n_envs=1, timeout=0.5)


def test_a_slow_env_is_not_stuck(make_sampler):
    sampler = make_sampler(lambda: Counter(change=lambda *_: time.sleep(0.3)), 5, 1, timeout=1)
    assert sampler.collect(ActorCriticAgent(sampler.spec)).steps == 5


@pytest.mark.timeout(30)
@pytest.mark.filterwarnings("ignore:env .* failed in close")
def test_close_returns_though_envs_hang_in_theirs(make_sampler):
    class Clingy(Counter):
        def close(self):
            time.sleep(999)

    make_sampler(leaving_its_pid(Clingy), n_envs=20, timeout=1).close()
    assert not any(is_running(pid) for pid in pids() if pid != os.getpid())


@pytest.mark.timeout(30)
def test_an_interrupt_closes_workers_whose_answers_are_unread(parallel):
    def bulky(_, result):
        result[4] = {"bulk": np.zeros(2**20)}

    calls = itertools.count()

    def interrupt():
        if next(calls):
            raise KeyboardInterrupt

    sampler = parallel(leaving_its_pid(lambda: Counter(change=bulky)), 2, 9)
    with pytest.raises(KeyboardInterrupt):
        sampler.collect(ActorCriticAgent(sampler.spec), stop=interrupt)
    assert [is_running(pid) for pid in pids()] == [False, False]


def test_envs_are_closed(make_sampler, tmp_path):
    class Tidy(Counter):
        def close(self):
            time.sleep(0.2)
            (tmp_path / f"closed-{self.np_random_seed}").touch()

    make_sampler(Tidy).close()
    assert len(list(tmp_path.glob("closed-*"))) == 4


def test_a_sampler_that_is_dropped_ends_its_workers(parallel):
    parallel(leaving_its_pid(Counter), 2, workers=2)
    assert [is_running(pid) for pid in pids()] == [False, False]


@pytest.mark.parametrize("mode", WITH_WORKERS)
def test_nothing_is_left_after_sigkill_of_the_main_process(both_platforms, tmp_path, mode):
    source = f"""
        import ctypes, os, subprocess
        from rlkit import ActorCriticAgent
        from tests.conftest import MODES
        from tests.toys import is_running, wait_until, Counter

        def hang(*_):
            subprocess.Popen(["sleep", "999"])
            print("hanging", flush=True)
            # PyDLL keeps the GIL. Only the Linux path can end such a worker.
            (ctypes.CDLL if os.environ["RLKIT_PORTABLE"] == "1" else ctypes.PyDLL)(None).sleep(999)

        if __name__ == "__main__":
            sampler = MODES[{mode!r}](lambda: Counter(change=hang), 2)
            sampler.collect(ActorCriticAgent(sampler.spec))
    """
    before = set(os.listdir("/dev/shm"))
    with subprocess.Popen(script(tmp_path, source), stdout=subprocess.PIPE) as main:
        main.stdout.readline(), main.stdout.readline()
        family = [child.pid for child in psutil.Process(main.pid).children(recursive=True)]
        main.kill()
    assert len(family) >= 4
    assert wait_until(lambda: not any(map(is_running, family)), 10)
    assert wait_until(lambda: set(os.listdir("/dev/shm")) <= before, 10)


def test_a_missing_main_guard_is_explained(both_platforms, tmp_path):
    result = run(script(tmp_path, "import rlkit\nrlkit.CpuSampler('CartPole-v1', workers=2)"), tmp_path)
    assert 'if __name__ == "__main__":' in result.stderr.splitlines()[-1]
    assert result.stderr.count("Traceback") == 1


def test_a_script_with_its_own_classes_exits_without_close(tmp_path):
    source = """
        import multiprocessing
        from rlkit import ActorCriticAgent, CpuSampler
        from tests.toys import is_running, wait_until, Counter

        class HasChild(Counter):
            def __init__(self):
                super().__init__()
                child = multiprocessing.get_context("fork").Process(target=int)
                child.start(), child.join()

        if __name__ == "__main__":
            sampler = CpuSampler(HasChild, 2, 3, workers=2)
            print(sampler.collect(ActorCriticAgent(sampler.spec)).steps)
    """
    result = run(script(tmp_path, source), tmp_path, timeout=100)
    assert (result.stdout, result.stderr, result.returncode) == ("6\n", "", 0)


def test_a_factory_that_cannot_be_pickled_is_explained():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to the workers"):
        CpuSampler(lambda: Counter(change=lock))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_workers_use_one_thread_no_cuda_and_the_present_environment(parallel, device, monkeypatch):
    def report(_, result):
        result[4] = {"seen": (torch.get_num_threads(), torch.cuda.is_initialized(), os.environ["LATE"])}

    torch.zeros(1, device=device)
    monkeypatch.setenv("LATE", device)
    with parallel(lambda: Counter(change=report), 2, 3, workers=2) as sampler:
        batch = sampler.collect(ActorCriticAgent(sampler.spec, device=device))
    assert [episode.info["seen"] for episode in batch.episodes] == [(1, False, device)] * 2


def test_an_env_that_calls_exit_is_an_error(make_sampler):
    sampler = make_sampler(failing(1, 2, lambda _: sys.exit()))
    with pytest.raises(EnvError, match=r"env 1 .* step 2 .*SystemExit"):
        sampler.collect(ActorCriticAgent(sampler.spec))


@pytest.mark.parametrize(("number", "told"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "stuck")])
def test_an_action_server_that_dies_or_freezes_is_named(number, told):
    others = set(multiprocessing.active_children())
    sampler = AsyncSampler(leaving_its_pid(Counter), 2, workers=1, inference="server", timeout=1)
    agent = ActorCriticAgent(sampler.spec)
    sampler.collect(agent, stop=lambda: True)
    (server,) = (
        child for child in set(multiprocessing.active_children()) - others if child.pid not in pids()
    )
    os.kill(server.pid, number)
    with pytest.raises(WorkerError, match=f"action server.*{told}"):
        sampler.collect(agent)
