import os
import resource
from pathlib import Path

import pytest

from rlkit import Checkpointer, RunFolder, Runner
from rlkit.errors import RlkitWarning
from tests.toys import Counter, parts, run, script


def kept():
    return sorted(int(path.name[5:]) // 64 for path in Path("run/checkpoints").glob("step_*"))


def saver(keep, resume=False):
    """Gives a function that saves one more batch for each return that it is given."""
    sampler, agent, algo = parts("CartPole-v1")
    folder = RunFolder(sampler, agent, algo, "run", resume=resume)
    checkpointer = Checkpointer(folder, keep=keep)

    def save(*returns):
        for mean in returns:
            sampler.collect(agent)
            checkpointer.save({"return_mean": mean})

    return folder, save


@pytest.mark.parametrize("name", ["meta.json", "state.safetensors"])
@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.filterwarnings("ignore::rlkit.errors.RlkitWarning")
def test_when_the_best_is_damaged_it_stays_and_so_does_the_next_best(name, is_resumed):
    folder, save = saver(keep=3)
    save(9, 8, 1)
    Path("run/checkpoints/step_0000000064", name).write_bytes(b"{")
    if is_resumed:
        folder.close()
        folder, save = saver(keep=3, resume=True)
    save(2, 3, 4)
    assert kept() == [1, 2, 4, 5, 6]


def test_a_checkpoint_that_the_folder_saved_directly_may_be_the_best():
    folder, save = saver(keep=1)
    save(1)
    folder.sampler.collect(folder._agent)
    folder.save_checkpoint({"return_mean": 9})
    save(2, 3)
    assert kept() == [2, 4]


def test_a_save_reads_no_other_checkpoint(tmp_path):
    source = """
        from tests.runners.test_checkpointer import saver
        _, save = saver(keep=3)
        is_read = lambda event, args: event == "open" and "checkpoints/step_" in str(args[0])
        sys.addaudithook(lambda *call: is_read(*call) and print(call))
        save(9, 1, 2, 3, 4, 5)
    """
    done = run(script(tmp_path, source), tmp_path)
    assert (done.returncode, done.stdout, kept()) == (0, "", [1, 4, 5, 6])


def test_an_old_checkpoint_that_cannot_be_deleted_goes_later():
    _, save = saver(keep=1)
    save(1)
    (in_the_way := Path("run/checkpoints/.step_0000000064.partial")).touch()
    with pytest.warns(RlkitWarning, match="Cannot delete the old checkpoint"):
        save(2)
    assert kept() == [1, 2]
    in_the_way.unlink()
    save(3)
    assert kept() == [3]


def test_training_outlasts_a_disk_that_is_full_for_a_moment():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(row):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]) if row["iteration"] == 1 else limits)

    runner = Runner(*parts(Counter), "run", quiet=True, checkpoint_every_iterations=1, keep_checkpoints=9)
    try:
        with pytest.warns(RlkitWarning, match="No checkpoint was saved at step 128"):
            runner.train(iterations=3, until=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (kept(), len(os.listdir("run/checkpoints"))) == ([1, 3], 2)
