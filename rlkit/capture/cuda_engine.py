"""Replaying a graph on CUDA, which saves launching its kernels one by one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from rlkit.system.resources import without_collecting


class CudaEngine:
    """A CUDA graph holds addresses, so it is recorded again when a tensor has moved."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        if any(tensor.is_cpu for tensor in inputs):
            raise NotImplementedError("it reads a tensor on the CPU. Keep that on the agent's device")

        def run() -> None:
            for output, result in zip(outputs, self._graph(*inputs), strict=True):
                output.copy_(result)

        with torch.no_grad(), torch.cuda.device(outputs[0].device):
            return _record(run).replay


def _record(function: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # cuDNN and cuBLAS set themselves up at their first calls, which a recording does not allow.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Freeing an old graph or a pinned block in the middle of a recording would break it.
    with without_collecting(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph
