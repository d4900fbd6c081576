"""Makes a torch function fast by tracing it: onnxruntime runs the graph on a CPU, and CUDA replays it."""

from rlkit.capture.captured import Captured
from rlkit.capture.nests import map_nested

__all__ = ["Captured", "map_nested"]
