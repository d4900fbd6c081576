"""Replays a traced graph as a CUDA graph, which saves launching its kernels one by one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import GraphModule

from rlkit.capture.loop import LoopShape
from rlkit.system.resources import without_collecting


class CudaEngine:
    """A CUDA graph stores addresses, so it must be recorded again when a tensor has moved."""

    def __init__(self, graph: GraphModule, loop: LoopShape | None = None) -> None:
        # A loop copies each result into its output anyway, so clones of the results are dropped.
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            if loop and all(_only_feeds_output(user) for user in node.users):
                node.replace_all_uses_with(node.args[0])
                graph.graph.erase_node(node)
        graph.recompile()
        self._graph, self._loop = graph, loop

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        if any(tensor.is_cpu for tensor in inputs):
            raise NotImplementedError("it reads a tensor on the CPU. Keep that on the agent's device")

        self._graph.to(outputs[0].device)  # moves the graph's constants, such as the list in x[:, [0, 2]]

        def run() -> None:
            if self._loop:
                self._run_loop(self._loop, inputs, outputs)
            else:
                _copy(outputs, self._graph(*inputs))

        with torch.no_grad(), torch.cuda.device(outputs[0].device):
            return _record(run).replay

    def _run_loop(self, loop: LoopShape, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        carried, end = loop.carried, loop.carried + loop.sliced
        carry = inputs[:carried]
        for row in range(loop.length):
            results = self._graph(*carry, *(each[row] for each in inputs[carried:end]), *inputs[end:])
            carry = results[:carried]
            _copy([each[row] for each in outputs[carried:]], results[carried:])
        _copy(outputs[:carried], carry)


def _only_feeds_output(node: torch.fx.Node) -> bool:
    is_alias = node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
    return node.op == "output" or (is_alias and all(map(_only_feeds_output, node.users)))


def _copy(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


@contextmanager
def _forbidding_sync() -> Iterator[None]:
    """Makes a GPU sync raise. During a recording, a sync would fail and leave torch on the wrong stream."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _record(function: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # Warm up first: cuDNN and cuBLAS initialise on their first calls, which a recording does not allow.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), _forbidding_sync():
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Freeing an old graph or a pinned block in the middle of a recording would break it.
    with without_collecting(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph
