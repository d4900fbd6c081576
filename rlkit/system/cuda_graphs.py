"""Replaying a function of tensors as one CUDA graph, which saves launching its kernels one by one."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Function = Callable[..., Any]


class CudaGraphs:
    """The graphs of one function, by its arguments' shapes. A copy of this starts with none.

    The function must not wait for the device or branch on a tensor's values, and running it
    twice must do no harm, since it is warmed up before it is captured.
    """

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._graphs: dict[tuple[Any, ...], tuple[Any, list[Any], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGraphs, ()

    def wrap(self, function: Function, module: nn.Module) -> Function:
        """`function` uses `module`, and takes and gives nested tensors. Wrap it anew if the module moves."""
        grads = (parameter.grad for parameter in module.parameters() if parameter.grad is not None)
        addresses = [
            tensor.data_ptr() for tensor in itertools.chain(module.parameters(), module.buffers(), grads)
        ]
        if addresses != self._addresses:
            self._addresses, self._graphs = addresses, {}
        device = next(module.parameters()).device

        def replay(*nested: Any) -> Any:
            args, nesting = pytree.tree_flatten(nested)
            key = tuple(None if arg is None else (arg.shape, arg.dtype) for arg in args)
            with torch.cuda.device(device):
                if key not in self._graphs:
                    self._graphs[key] = _capture(
                        lambda *flat: function(*pytree.tree_unflatten(flat, nesting)),
                        [None if arg is None else arg.clone() for arg in args],
                    )
                graph, inputs, output = self._graphs[key]
                for fixed, arg in zip(inputs, args, strict=True):
                    if arg is not None:
                        fixed.copy_(arg)
                graph.replay()
                return pytree.tree_map_only(Tensor, Tensor.clone, output)

        return replay


def _capture(function: Function, inputs: list[Any]) -> tuple[Any, list[Any], Any]:
    # cuDNN, cuBLAS and autograd set themselves up at their first calls, which a capture does not allow.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Freeing an old graph or a pinned block in the middle of a capture would break it.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = function(*inputs)
    finally:
        if was_collecting:
            gc.enable()
    return graph, inputs, output
