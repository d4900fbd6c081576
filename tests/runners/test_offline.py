"""The tests of W&B, MLflow and Jupyter are in the files named inside_*.py, and run with only loopback."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.toys import ROOT

# None of the user's variables is passed on, because they may name a server or hold a key.
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "PYTHONPATH": str(ROOT),
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    # W&B's description of the machine can include asking a cloud's metadata service.
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
}


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("unshare"), reason="needs unshare")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["services", "notebook"])
def test_with_only_loopback(name):
    from tests.offline import UNSHARE, offline

    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    command = offline(sys.executable, "-m", "pytest", "-q", f"tests/runners/inside_{name}.py")
    result = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-12000:] + result.stderr[-2000:]
