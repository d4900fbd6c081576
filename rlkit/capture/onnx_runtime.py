"""The only place where rlkit, its tests and its benchmarks import onnxruntime."""

import os
from types import ModuleType

from rlkit import checks

PACKAGES = "onnx onnxscript onnxruntime"


def import_onnxruntime() -> ModuleType:
    """Imports onnxruntime with telemetry off. Call this before anything else that may import it."""
    # onnxruntime reads this variable on import. The call below is too late to stop its first event.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = checks.extra("onnxruntime", PACKAGES)
    runtime.disable_telemetry_events()  # in case the program had already imported it
    return runtime
