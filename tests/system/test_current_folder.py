"""What lies in the current folder is not imported, and an env that leaves it takes no run along."""

import os
from pathlib import Path

import pytest

from rlkit import RunFolder, Runner
from tests.toys import Counter, parts, run, script


def test_no_process_imports_a_stray_module(tmp_path, both_platforms):
    source = """
        import rlkit
        if __name__ == "__main__":
            rlkit.train("ppo", "run", env="CartPole-v1", steps=1, horizon=8, mode="cpu", workers=1)
    """
    (current := tmp_path / "current").mkdir()
    for name in ("signal", "multiprocessing", "numpy", "matplotlib"):
        (current / f"{name}.py").write_text("open('imported', 'w')")
    assert run(script(tmp_path, source), current).returncode == 0
    assert not (current / "imported").exists()


@pytest.mark.parametrize("folder", ["runs/x", None])
@pytest.mark.parametrize("is_custom", [False, True])
def test_a_run_is_where_the_user_was_before_the_envs_were_made(tmp_path, folder, is_custom):
    (scratch := tmp_path / "scratch").mkdir()

    def wandering():
        os.chdir(scratch)
        return Counter(change=lambda *_: os.chdir(scratch))

    if is_custom:
        RunFolder(*parts(wandering), folder).save_checkpoint()
    else:
        Runner(*parts(wandering), folder, eval_every_steps=1, eval_episodes=1).train(iterations=2)
    assert (Path.cwd(), os.listdir(scratch)) == (tmp_path, [])
    assert list(tmp_path.glob("runs/*/checkpoints/step_*"))
