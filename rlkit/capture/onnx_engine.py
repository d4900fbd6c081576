"""Runs a graph on the CPU with onnxruntime, which has far less overhead per operation than torch.

Dense layers over many rows are cut out of the graph, and run on rlkit's kernel instead.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor
from torch.fx import GraphModule

from rlkit import private_apis
from rlkit.buffers import Array
from rlkit.capture.dense_stage import DenseStage, kernel_obstacle
from rlkit.capture.loop import LoopShape
from rlkit.capture.onnx_runtime import import_onnxruntime
from rlkit.capture.rewrites import has_fixed_shape, rewrite
from rlkit.capture.stages import cut
from rlkit.errors import warn

# The minimum work that is worth waking other threads for.
# For the kernel, this counts the multiplications in all of its stages.
_WORTH_SPLITTING = 2**22
# For onnxruntime, it counts the output values or the multiplications of a single operation.
_MANY_NUMBERS, _MANY_MULTIPLICATIONS = 2**19, 2**23
_warn_once = cache(warn)


class OnnxEngine:
    """Reads and writes the tensors in place, so updated weights need not be copied."""

    def __init__(
        self, graph: GraphModule, examples: Sequence[Tensor], threads: int, loop: LoopShape | None = None
    ) -> None:
        self._inputs = [f"input_{i}" for i in range(len(examples))]
        model = _exported(graph, examples, self._inputs)
        self._outputs = [each.name for each in model.graph.outputs]
        self._stages: list[_Session | DenseStage] = []
        stages, shared = ([model.graph], []) if loop else cut(model.graph)
        self._obstacle = kernel_obstacle() if any(isinstance(stage, list) for stage in stages) else None
        if self._obstacle:
            stages, shared = [model.graph], []
        self._intermediates = {
            each.name: _tensor_for(each) for each in shared if each.name not in self._inputs + self._outputs
        }
        splits = (
            sum(each.size for stage in stages if isinstance(stage, list) for each in stage)
            >= _WORTH_SPLITTING
        )
        for stage in stages:
            if isinstance(stage, list):
                self._stages.append(DenseStage(stage, {each.name for each in shared}, threads, splits))
                continue
            proto = ir.to_proto(
                ir.Model(stage, ir_version=model.ir_version, functions=model.functions.values())
            )
            self._stages.append(
                _Session(_as_scan(proto, loop) if loop else proto, _threads_for(threads, stage))
            )
        if loop:
            self._outputs = [f"whole_{name}" for name in self._outputs]

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        if self._obstacle:  # warn here, because warnings are off while a graph is built
            _warn_once(f"Dense layers run on onnxruntime, which is slower. llvmlite failed: {self._obstacle}")
        tensors = dict(zip(self._inputs + self._outputs, (*inputs, *outputs), strict=True))
        if not all(tensor.is_contiguous() for tensor in tensors.values()):
            raise NotImplementedError("one of its tensors is not contiguous")
        calls = [stage.bind(self._intermediates | tensors) for stage in self._stages]

        def run() -> None:
            for call in calls:
                call()

        return run if len(calls) > 1 else calls[0]


class _Session:
    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # Spinning is 10% faster on an idle machine, but loses half the speed when another run shares it.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4
        self._session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._binding = self._session.io_binding()
        self._ports = [(self._binding.bind_input, each.name) for each in self._session.get_inputs()]
        self._ports += [(self._binding.bind_output, each.name) for each in self._session.get_outputs()]
        self._bound: dict[str, tuple[int, Array]] = {}
        """For each bound name: its address, and an array that keeps that memory alive."""

    def bind(self, memory: Mapping[str, Tensor]) -> Callable[[], None]:
        for bind_port, name in self._ports:
            if self._bound.get(name, (None,))[0] != (address := memory[name].data_ptr()):
                array = memory[name].detach().numpy()
                bind_port(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
                self._bound[name] = address, array
        return partial(self._session.run_with_iobinding, self._binding)


def _exported(graph: GraphModule, examples: Sequence[Tensor], names: Sequence[str]) -> Any:
    with private_apis.caching_onnx_operations():
        program: Any = torch.onnx.export(
            graph.eval(), tuple(examples), input_names=names, dynamo=True, optimize=False, verbose=False
        )
    # onnxscript's full optimiser is avoided, because it would simplify x + 1e-9 to x.
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    rewrite(program.model.graph)
    optimizer.remove_unused_nodes(program.model)
    return program.model


def _tensor_for(value: Any) -> Tensor:
    if value.is_initializer():
        return torch.from_numpy(value.const_value.numpy().copy())
    dtype = torch.from_numpy(np.empty(0, value.dtype.numpy())).dtype
    return torch.empty(tuple(value.shape), dtype=dtype, device="cpu")


def _threads_for(threads: int, graph: ir.Graph) -> int:
    # ScatterND's threads race where an index repeats.
    if any(node.op_type == "ScatterND" for node in graph):
        return 1
    return threads if any(map(_is_large, graph)) else 1


def _is_large(node: Any) -> bool:
    if not has_fixed_shape(result := node.outputs[0]):
        return False
    is_product = node.op_type in ("Gemm", "MatMul") and has_fixed_shape(node.inputs[0])
    size = math.prod(result.shape)
    return bool(
        size >= _MANY_NUMBERS or (is_product and size * node.inputs[0].shape[-1] >= _MANY_MULTIPLICATIONS)
    )


def _as_scan(model: onnx.ModelProto, loop: LoopShape) -> onnx.ModelProto:
    """Wraps the model's graph in a Scan. The inputs keep their names."""
    body = model.graph

    def outer_value(value: onnx.ValueInfoProto, name: str, has_rows: bool) -> onnx.ValueInfoProto:
        kind = value.type.tensor_type
        shape = [loop.length] * has_rows + [dim.dim_value for dim in kind.shape.dim]
        return onnx.helper.make_tensor_value_info(name, kind.elem_type, shape)

    end = loop.carried + loop.sliced
    inputs = [outer_value(x, x.name, loop.carried <= i < end) for i, x in enumerate(body.input)]
    outputs = [outer_value(x, f"whole_{x.name}", i >= loop.carried) for i, x in enumerate(body.output)]
    # The body reads the remaining inputs from the outer graph. Its own inputs need distinct names.
    del body.input[end:]
    row_names = {each.name: f"row_{each.name}" for each in body.input}
    for each in body.input:
        each.name = row_names[each.name]
    for node in body.node:
        node.input[:] = [row_names.get(name, name) for name in node.input]
    scan = onnx.helper.make_node(
        "Scan", list(row_names), [each.name for each in outputs], body=body, num_scan_inputs=loop.sliced
    )
    model.graph.CopyFrom(onnx.helper.make_graph([scan], "loop", inputs, outputs))
    return model
