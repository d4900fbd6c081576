"""The one way in which rlkit, its tests and its benchmarks import onnxruntime."""

import os
from typing import Any

from rlkit import checks

PACKAGES = "onnx onnxscript onnxruntime"


def import_onnxruntime() -> Any:
    """Import it with its telemetry off. Call this before anything else that may import it."""
    # It reads this as it loads. By the time of the call below, its first event would be out.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = checks.extra("onnxruntime", PACKAGES)
    runtime.disable_telemetry_events()  # for a program that had imported it already
    return runtime
