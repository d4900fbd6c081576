import os
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlkit
from rlkit import Checkpointer, CsvLogger, RunFolder, Runner, TensorBoardLogger, Tracker, load_policy
from rlkit.checkpoints import store
from rlkit.config.tables import resolve
from rlkit.errors import RlkitWarning
from rlkit.runners.assembly import assembled
from rlkit.runners.log_file import read_rows
from rlkit.saving import file_format
from tests.toys import Counter, parts, wait_until, weights


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps_in(folder):
    return [row["steps"] for row in read_rows(Path(folder, "progress.csv"))]


def steps_on_the_board(folder):
    return [event.step for event in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars("lag")]


class Reuse:
    """Takes the folder away, and trains a new run under its name."""

    def __init__(self, take_away):
        self.take_away = take_away

    def __call__(self):
        self.take_away("run")
        Runner(*parts("CartPole-v1"), "run", tensorboard=True, checkpoint_every_iterations=1).train(128)
        self.left_as = contents("run")


@pytest.mark.parametrize(
    ("take_away", "said", "folder", "steps"),
    [
        (shutil.rmtree, "deleted or moved away", "run-continued", [192, 256]),
        (lambda run: os.rename(run, "old"), "renamed", "old", [64, 128, 192, 256]),
        (lambda run: os.renames(run, "far/away"), "deleted or moved away", "run-continued", [192, 256]),
        (
            lambda run: (shutil.copytree(run, "copy"), shutil.rmtree(run)),
            "deleted",
            "run-continued",
            [192, 256],
        ),
    ],
)
def test_a_run_goes_on_elsewhere_and_leaves_the_new_one_alone(take_away, said, folder, steps):
    def meanwhile(row):
        if row["iteration"] == 2:
            assert wait_until(
                lambda: b"".join(contents("run/tensorboard").values()).count(b"value_loss") == 2, 60
            )
            reuse()

    reuse = Reuse(take_away)
    runner = Runner(
        *parts(Counter), "run", tensorboard=True, checkpoint_every_iterations=1, keep_checkpoints=1
    )
    with pytest.warns(RlkitWarning, match=f"{said}.* goes on in .*{folder}"):
        runner.train(iterations=4, until=meanwhile)
    assert contents("run") == reuse.left_as
    assert runner.run_dir == Path(folder).absolute()
    assert steps_in(folder) == steps_on_the_board(folder) == steps
    assert torch.equal(weights(load_policy(folder).agent), weights(runner.agent))
    with pytest.warns(RlkitWarning, match="could not be replayed"):
        assert Runner(*parts(Counter), folder, resume=True).train(iterations=5)["steps"] == 320


def test_so_does_a_custom_runner_which_saves_at_once():
    (sampler, agent, algo), tracker, reuse = parts(Counter), Tracker(), Reuse(shutil.rmtree)
    with RunFolder(sampler, agent, algo, "run") as folder:
        loggers = CsvLogger(folder.progress_csv), TensorBoardLogger("run/tensorboard"), Checkpointer(folder)
        reuse()
        row = tracker.add(sampler.collect(agent))
        with pytest.warns(RlkitWarning, match="goes on in"):
            [logger.log(row) for logger in loggers]
        loggers[1].close()
    assert contents("run") == reuse.left_as
    assert steps_in("run-continued") == steps_on_the_board("run-continued") == [64]
    assert os.listdir("run-continued/checkpoints") == ["step_0000000064"]


def test_a_folder_may_be_replaced_between_two_calls():
    runner, reuse = Runner(*parts(Counter), "run"), Reuse(shutil.rmtree)
    runner.train(iterations=2)
    reuse()
    with pytest.warns(RlkitWarning, match="goes on in"):
        runner.train(iterations=3)
    assert contents("run") == reuse.left_as
    assert steps_in("run-continued") == [192]


def test_or_in_the_middle_of_a_save():
    sampler, agent, algo = parts(Counter)
    folder, reuse, state_dict = RunFolder(sampler, agent, algo, "run"), Reuse(shutil.rmtree), algo.state_dict
    algo.state_dict = lambda: (hasattr(reuse, "left_as") or reuse(), state_dict())[1]
    with pytest.warns(RlkitWarning, match="goes on in"):
        assert folder.save_checkpoint() == Path("run-continued/checkpoints/step_0000000000").absolute()
    assert contents("run") == reuse.left_as


def test_the_replay_is_not_linked_from_the_new_runs_checkpoint_of_the_same_name():
    settings = {"env": "CartPole-v1", "n_envs": 2, "horizon": 8, "algo": {"replay_size": 100}}
    with assembled(*resolve(settings | {"seed": 0}, {"algorithm": "dqn"}), "run") as runner:
        runner.train(iterations=1)
        shutil.rmtree("run")
        rlkit.train("dqn", "run", seed=1, iterations=1, **settings)
        with pytest.warns(RlkitWarning, match="goes on in"):
            runner.train(iterations=1)
    meta, _ = file_format.read(store.listed(Path("run-continued/checkpoints"))[-1], whole=True)
    assert meta["pieces"]


@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
def test_a_run_stays_where_it_is_if_only_its_lock_or_its_checkpoints_are_deleted():
    def tidy(_):
        os.remove("run/.lock")
        shutil.rmtree("run/checkpoints")

    Runner(*parts(Counter), "run", checkpoint_every_iterations=1).train(iterations=3, until=tidy)
    assert (os.listdir(), steps_in("run")) == (["run"], [64, 128, 192])
    assert os.listdir("run/checkpoints") == ["step_0000000192"]


def test_loggers_keep_to_where_they_were_made():
    log, board = CsvLogger("progress.csv"), TensorBoardLogger("tensorboard")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    for logger in (log, board):
        logger.log({"steps": 5, "lag": 0})
    board.close()
    assert (os.listdir(), steps_in(".."), steps_on_the_board("..")) == ([], [5], [5])
