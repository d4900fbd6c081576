"""The tests that start Ray are in the files named inside_*.py, and run only through tests/offline.py."""

import shutil
import subprocess
import sys

import pytest

from tests.toys import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("unshare"), reason="needs unshare"
)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("cluster", "not slow"),
        ("tune", "not slow"),
        pytest.param("local", "not slow", marks=pytest.mark.slow),
        pytest.param("tune", "slow", marks=pytest.mark.slow),
    ],
)
def test_with_only_loopback(name, marks):
    from tests.offline import UNSHARE, offline

    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    command = offline(sys.executable, "-m", "pytest", "-q", "-m", marks, f"tests/ray/inside_{name}.py")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
