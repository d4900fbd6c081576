"""Running a graph on the CPU with onnxruntime, which spends far less than torch on each small operation."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rlkit.capture.loop import LoopShape
from rlkit.system.onnx_runtime import import_onnxruntime

aten = torch.ops.aten
# Below this many multiplications in a graph, waking another thread costs more than it saves.
_LEAST_FOR_THREADS = 2**24


class OnnxEngine:
    """It reads and writes the tensors where they lie, so weights that change need no copy."""

    def __init__(
        self, graph: GraphModule, examples: Sequence[Tensor], threads: int, loop: LoopShape | None = None
    ) -> None:
        runtime = import_onnxruntime()
        names = [f"input_{i}" for i in range(len(examples))]
        program: Any = torch.onnx.export(
            graph.eval(), tuple(examples), input_names=names, dynamo=True, optimize=False, verbose=False
        )
        # Only this part of onnxscript's optimiser. The rest takes x + 1e-9 for x.
        optimizer = importlib.import_module("onnxscript.optimizer")
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
        options = runtime.SessionOptions()
        # ScatterND's threads race where an index repeats.
        may_share = not any(node.op_type == "ScatterND" for node in program.model.graph)
        is_large = _multiplications(graph) >= _LEAST_FOR_THREADS
        options.intra_op_num_threads = threads if is_large and may_share else 1
        # Spinning gains a tenth on an idle machine, and loses half beside another run.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4
        model = _as_scan(program.model_proto, loop) if loop else program.model_proto
        self._session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._binding = self._session.io_binding()
        self._inputs = [(each.name, names.index(each.name)) for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]
        self._bound: dict[str, tuple[int, Any]] = {}
        """By name: the address, and an array that keeps the memory there."""

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        for name, place in self._inputs:
            self._point(self._binding.bind_input, name, inputs[place])
        for name, tensor in zip(self._outputs, outputs, strict=True):
            self._point(self._binding.bind_output, name, tensor)
        return partial(self._session.run_with_iobinding, self._binding)

    def _point(self, bind: Callable[..., None], name: str, tensor: Tensor) -> None:
        if self._bound.get(name, (None,))[0] != (address := tensor.data_ptr()):
            if not tensor.is_contiguous():
                raise NotImplementedError("one of its tensors is not contiguous")
            array = tensor.detach().numpy()
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            self._bound[name] = address, array


def _as_scan(model: Any, loop: LoopShape) -> Any:
    """With its graph as the body of a Scan, whose inputs keep their names."""
    onnx, body = importlib.import_module("onnx"), model.graph

    def outside(value: Any, name: str, has_rows: bool) -> Any:
        kind = value.type.tensor_type
        shape = [loop.length] * has_rows + [dim.dim_value for dim in kind.shape.dim]
        return onnx.helper.make_tensor_value_info(name, kind.elem_type, shape)

    end = loop.carried + loop.sliced
    inputs = [outside(x, x.name, loop.carried <= i < end) for i, x in enumerate(body.input)]
    outputs = [outside(x, f"whole_{x.name}", i >= loop.carried) for i, x in enumerate(body.output)]
    # The body reads the other inputs from the scope around it. Its own may not have the names of any there.
    del body.input[end:]
    own = {each.name: f"row_{each.name}" for each in body.input}
    for each in body.input:
        each.name = own[each.name]
    for node in body.node:
        node.input[:] = [own.get(name, name) for name in node.input]
    scan = onnx.helper.make_node(
        "Scan", list(own), [each.name for each in outputs], body=body, num_scan_inputs=loop.sliced
    )
    model.graph.CopyFrom(onnx.helper.make_graph([scan], "loop", inputs, outputs))
    return model


def _multiplications(graph: GraphModule) -> int:
    products = (
        node
        for node in graph.graph.nodes
        if node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default)
    )
    return sum(math.prod(node.meta["val"].shape) * node.args[-1].meta["val"].shape[-2] for node in products)
