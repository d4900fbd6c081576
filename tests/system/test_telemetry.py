import os
import subprocess
import sys

import pytest

from tests.offline import offline


@pytest.mark.skipif(sys.platform != "linux", reason="needs a network namespace")
def test_exporting_starts_no_telemetry(tmp_path):
    """onnxruntime's would leave a device id in the home folder."""
    program = """
import pathlib, rlkit
agent = rlkit.ActorCriticAgent(rlkit.SerialSampler("CartPole-v1").spec)
rlkit.export_onnx(rlkit.Policy(agent), "policy.onnx")
print([path.name for path in pathlib.Path.home().rglob("*") if "onnxruntime" in str(path)])
"""
    command, environment = offline(sys.executable, "-c", program), {"PATH": os.environ["PATH"]}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "[]\n"
    assert (tmp_path / "policy.onnx").exists()
