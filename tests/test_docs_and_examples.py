"""The docs' samples and the examples, run as a user would: from another folder, with no PYTHONPATH."""

import re
import shlex
import sys

import pytest

from rlkit.cli.main import main
from tests.toys import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_EXAMPLES = "example_1", "example_3"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("rlkit ")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_samples_run(page, tmp_path):
    (tmp_path / "sample.py").write_text("\n".join(blocks(page, "python")))
    result = run([sys.executable, "sample.py"], tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run(page, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for command in commands(page):
        assert main(shlex.split(command, comments=True)[1:]) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.name, marks=() if path.stem in QUICK_EXAMPLES else pytest.mark.slow)
        for path in sorted(ROOT.glob("examples/*.py"))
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
