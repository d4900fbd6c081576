import faulthandler
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from rlkit import PPO, ActorCriticAgent, Checkpointer, CpuSampler, RunFolder, Runner, Stopper, load_policy
from rlkit.checkpoints.contents import Checkpoint
from rlkit.errors import RlkitWarning
from tests.toys import Counter, failing, parts, script, wait_until, weights

SIGINT, SIGTERM, SIGHUP, SIGUSR1 = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1


@pytest.fixture(autouse=True)
def usual_handlers():
    """Also under nohup."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (SIGHUP, SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def reason():
    return json.loads(Path("run/summary.json").read_text())["stop_reason"]


def at(iteration, *numbers):
    """An `until` that sends these signals, and never holds."""

    def send(row):
        for number in numbers if row["iteration"] == iteration else ():
            signal.raise_signal(number)

    return send


def signal_in_saves(algo, *numbers):
    state_dict = algo.state_dict
    algo.state_dict = lambda: ([signal.raise_signal(number) for number in numbers], state_dict())[1]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_each_stopping_signal_saves(name):
    with pytest.raises(SystemExit) as exit:
        Runner(*parts(Counter), "run").train(iterations=9, until=at(2, signal.Signals[name]))
    assert (exit.value.code, reason()) == (128 + signal.Signals[name], name)
    assert Checkpoint.read("run").meta["steps"] == 2 * 64
    assert signal.getsignal(signal.Signals[name]) == signal.SIG_DFL


def test_the_second_sighup_of_a_closing_terminal_lets_the_batch_finish():
    def twice(_):
        signal.raise_signal(SIGHUP), signal.raise_signal(SIGHUP)

    with pytest.raises(SystemExit):
        Runner(*parts(failing(0, 20, twice)), "run").train(iterations=9)
    assert Checkpoint.read("run").meta["steps"] == 2 * 64


def test_an_ignored_signal_and_a_users_handlers_are_left_alone():
    seen = []
    signal.signal(SIGHUP, signal.SIG_IGN)
    signal.signal(SIGUSR1, lambda number, _: seen.append(number))
    with open("stacks", "w") as file:
        faulthandler.register(signal.SIGUSR2, file)
        try:
            Runner(*parts(Counter), "run").train(iterations=3, until=at(1, SIGHUP, SIGUSR1, signal.SIGUSR2))
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert (reason(), seen) == ("iterations", [SIGUSR1])
    assert "in send" in Path("stacks").read_text()


@pytest.mark.parametrize("settings", [{}, {"checkpoint_every_iterations": 2}], ids=["last", "periodic"])
def test_any_number_of_signals_leave_the_checkpoint_that_is_being_saved(settings):
    sampler, agent, algo = parts(Counter)
    signal_in_saves(algo, SIGINT, SIGTERM, SIGINT, SIGHUP)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        Runner(sampler, agent, algo, "run", **settings).train(iterations=9, until=at(2, SIGINT))
    assert os.listdir("run/checkpoints") == ["step_0000000128"]
    assert torch.equal(weights(load_policy("run").agent), weights(agent))
    assert reason() == "SIGINT"


def test_a_custom_runner_saves_when_signals_come_between_its_loop_and_its_save():
    sampler, agent, algo = parts(Counter)

    def train():
        with RunFolder(sampler, agent, algo, "run") as folder, Stopper(steps=999) as stopper:
            while not stopper.reason({"steps": sampler.steps}):
                algo.update(sampler.collect(agent))
                signal.raise_signal(SIGINT)
            signal.raise_signal(SIGINT)
            Checkpointer(folder).save()

    with pytest.raises(KeyboardInterrupt):
        train()
    assert os.listdir("run/checkpoints") == ["step_0000000064"]


def test_without_a_stopper_ctrl_c_takes_effect_after_the_save():
    sampler, agent, algo = parts(Counter)
    signal_in_saves(algo, SIGINT, SIGINT)
    with pytest.raises(KeyboardInterrupt):
        RunFolder(sampler, agent, algo, "run").save_checkpoint()
    assert os.listdir("run/checkpoints") == ["step_0000000000"]


def test_a_worker_that_is_stuck_during_the_save_is_left_behind():
    with CpuSampler(Counter, 2, 8, workers=1) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        folder, state_dict = RunFolder(sampler, agent, PPO(agent), "run"), sampler.state_dict
        sampler.collect(agent)
        os.kill(sampler._supervisor.transport.children[0].process.pid, signal.SIGSTOP)
        sampler.state_dict = lambda: (signal.raise_signal(SIGINT), state_dict())[1]
        with pytest.raises(KeyboardInterrupt):
            folder.save_checkpoint()
    assert Checkpoint.read("run").meta["steps"] == 16


def test_ctrl_c_again_and_again_escapes_a_stuck_env_and_saves(tmp_path):
    source = """
        import pathlib, time, rlkit
        from tests.toys import failing
        if __name__ == "__main__":
            env = failing(0, 12, lambda _: (pathlib.Path("stuck").touch(), time.sleep(1000)))
            with rlkit.CpuSampler(env, 2, 8, seed=0, workers=1) as sampler:
                agent = rlkit.ActorCriticAgent(sampler.spec)
                rlkit.Runner(sampler, agent, rlkit.PPO(agent), "run").train(steps=999)
    """

    def press():
        process.send_signal(SIGINT)
        return Path("run/summary.json").exists()

    process = subprocess.Popen(script(tmp_path, source))
    try:
        assert wait_until(Path("stuck").exists, 100)
        assert wait_until(press, 100)
        process.wait(100)
    finally:
        process.kill()
    assert (reason(), Checkpoint.read("run").meta["steps"]) == ("SIGINT", 16)


def test_the_last_checkpoint_is_saved_though_the_workers_have_just_died():
    def kill(_):
        for handle in sampler._supervisor.transport.children.values():
            handle.process.kill()
            handle.process.join()
        return True

    with CpuSampler(Counter, 2, 8, workers=1) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        with pytest.warns(RlkitWarning, match="lacks the episodes that were under way"):
            Runner(sampler, agent, PPO(agent), "run").train(until=kill)
    assert (reason(), os.listdir("run/checkpoints")) == ("condition", ["step_0000000016"])


def test_a_fork_ends_on_sigterm_as_usual():
    with Stopper(steps=1):
        if not (child := os.fork()):
            signal.raise_signal(SIGTERM)
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -SIGTERM


def test_sighup_to_the_process_group_leaves_no_complaint(tmp_path, both_platforms):
    source = """
        import os, signal, rlkit
        if __name__ == "__main__":
            with rlkit.CpuSampler("CartPole-v1", 2, 8, workers=1) as sampler:
                agent = rlkit.ActorCriticAgent(sampler.spec)
                runner = rlkit.Runner(sampler, agent, rlkit.PPO(agent), "run", eval_every_steps=32,
                                      eval_episodes=1, eval_workers=1)
                runner.train(until=lambda row: row["iteration"] == 1 and os.killpg(0, signal.SIGHUP))
    """
    done = subprocess.run(
        script(tmp_path, source), capture_output=True, text=True, start_new_session=True, check=False
    )
    assert (done.returncode, reason()) == (129, "SIGHUP")
    assert done.stderr.strip() == "Stopping to save. If an env is stuck, send the signal again."
    assert Checkpoint.read("run").meta["steps"] > 0
