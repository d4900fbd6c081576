"""Makes a torch function fast by tracing it: onnxruntime runs the graph on a CPU, and CUDA replays it."""

from rlkit.buffers.tree import map_nested
from rlkit.capture.captured import Captured
from rlkit.capture.loop import Loop
from rlkit.capture.staging import Staging, uploaded

__all__ = ["Captured", "Loop", "Staging", "map_nested", "uploaded"]
