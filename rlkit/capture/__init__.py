"""Speeds up a torch function by tracing it, and running the graph on onnxruntime or as a CUDA graph."""

from rlkit.buffers.tree import map_nested
from rlkit.capture.captured import Captured
from rlkit.capture.loop import Loop
from rlkit.capture.staging import Staging, uploaded

__all__ = ["Captured", "Loop", "Staging", "map_nested", "uploaded"]
