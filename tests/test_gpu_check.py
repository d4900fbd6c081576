"""The command that checks a GPU machine, as far as it goes without a GPU."""

import shutil
import sys
import zipfile

from tests.toys import ROOT, run


def test_a_missing_package_is_named_and_then_taken_from_its_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "benchmarks").mkdir()
    shutil.copy(ROOT / "benchmarks/gpu_check.py", tmp_path / "benchmarks")
    (tmp_path / "benchmarks/gpu.py").write_text("import sys, made_up; print(made_up.WORD, *sys.argv[-2:])")
    (tmp_path / "pyproject.toml").write_text('project.dependencies = ["numpy>=2", "made-up>=1"]')
    command = [sys.executable, "benchmarks/gpu_check.py", "--out", "out", "--only", "benchmark"]
    assert "are missing: made-up." in run(command, tmp_path).stderr

    with zipfile.ZipFile(tmp_path / "made_up-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("made_up.py", "WORD = 'unpacked'")
        wheel.writestr("made_up-1.0.dist-info/METADATA", "Name: made-up\nRequires-Dist: absent; extra == 'x'")
    done = run([*command, "--wheels", ".", "--device", "cpu", "--works", "pong"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/benchmark.log").read_text() == "unpacked --works pong\n"
    assert "no CUDA device" in (tmp_path / "out/machine.txt").read_text()
