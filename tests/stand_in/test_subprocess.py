import sys

import pytest

from tests.toys import ROOT, run


# About a hundred tests run inside this one, and each of them has the usual time limit.
@pytest.mark.timeout(1200)
def test_on_a_stand_in_for_cuda_which_is_no_gpu_run(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "no:cacheprovider",
        "--stand-in",
        "-m",
    ]
    done = run([sys.executable, *words, "stand_in and not slow"], ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
