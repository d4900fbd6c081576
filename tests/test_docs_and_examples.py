"""The docs' samples and the examples, run as a user would: from another folder, with no PYTHONPATH."""

import re
import shlex
import sys
from pathlib import Path

import griffe
import pytest

import rlkit
from rlkit.cli.main import main
from tests.toys import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_EXAMPLES = "example_1", "example_3", "port"
REFERENCE = ROOT / "docs/api.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if re.match(r"rlkit |python \w+\.py", line)]


def save_files(page):
    """Saves each block whose first line names a file. Returns the other blocks, as one program."""
    program = ""
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            Path(name[1]).write_text(block)
        else:
            program += block
    return program


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") or commands(page)], ids=lambda page: page.name
)
def test_samples_run(page, tmp_path):
    Path("sample.py").write_text(program := save_files(page))
    for command in [["python", "sample.py"]] * bool(program) + commands(page):
        if command[0] == "rlkit":
            assert main(command[1:]) == 0, command
        else:
            result = run([sys.executable, *command[1:]], tmp_path)
            assert result.returncode == 0, result.stderr


def test_the_reference_documents_every_public_name():
    entries = re.findall(
        r"^::: rlkit\.(\S+)(?:\n +options: .*members: \[(.*)\])?", REFERENCE.read_text(), re.M
    )
    assert {name for name, _ in entries} >= set(rlkit.__all__) - {"__version__"}
    package = griffe.load("rlkit", search_paths=[ROOT])
    paths = [f"{name}.{member}" for name, members in entries for member in members.split(", ") if member]
    assert [path for path in [*dict(entries), *paths] if not package[path].docstring] == []


def test_the_port_is_no_longer_than_its_original_and_uses_no_private_name():
    port, original = ((ROOT / f"examples/from_sb3/{name}.py").read_text() for name in ("port", "original"))
    assert len(port.splitlines()) <= len(original.splitlines())
    assert len(port) <= len(original)
    assert not re.search(r"\b_[a-z]|from rlkit\.", port)


@pytest.mark.slow
def test_the_ports_original_runs(tmp_path):
    result = run([sys.executable, str(ROOT / "examples/from_sb3/original.py")], tmp_path)
    assert "The first job" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.name, marks=() if path.stem in QUICK_EXAMPLES else pytest.mark.slow)
        for path in [*sorted(ROOT.glob("examples/*.py")), ROOT / "examples/from_sb3/port.py"]
        if path.stem != "ray_tune"  # which tests/ray runs, away from the network
    ],
)
def test_examples_learn(example, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # other tests share the cores
    result = run([sys.executable, str(example), *["2000"] * (example.stem == "car_racing")], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(tmp_path.glob("runs/**/checkpoints/step_*"))


def test_example_1_fails_if_the_agent_has_not_learned(tmp_path):
    source = (ROOT / "examples/example_1.py").read_text()
    (tmp_path / "brief.py").write_text(source.replace("300_000", "1").replace("1_000", "5"))
    result = run([sys.executable, "brief.py"], tmp_path)
    assert (result.returncode, result.stderr.split(":")[0]) == (1, "The agent did not learn")
