import sys

from tests.toys import ROOT, run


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
