"""Faster forms of ONNX operations on many short rows, with the very same results.

Where onnxruntime broadcasts, it spends as long on each row as on some fifty numbers. So operands are
brought to their full shape first, by the operations that it is quick at.
"""

from typing import Any

import numpy as np
from onnxscript import ir

from rlkit.capture.products import has_fixed_shape

_LEAST_ROWS, _MOST_COLUMNS = 128, 8
_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}


def rewrite_narrow(graph: Any) -> None:
    for node in list(graph):
        if not all(each is not None and has_fixed_shape(each) for each in (*node.inputs, *node.outputs)):
            continue
        shape, ranks = tuple(node.outputs[0].shape), [len(each.shape) for each in node.inputs]
        if not shape or shape[0] < _LEAST_ROWS:
            continue
        if node.op_type == "Gather" and ranks == [1, 1]:
            node.op_type = "GatherElements"
        elif len(shape) != 2 or not 0 < shape[1] <= _MOST_COLUMNS:
            continue
        elif node.op_type == "Expand" and node.inputs[0].shape == [shape[0], 1]:
            node.op_type = "Identity"
            node.replace_input_with(0, _in_full(node.inputs[0], shape, node))
            node.resize_inputs(1)
        elif node.op_type in _BROADCASTING:
            for place, value in enumerate(node.inputs):
                # One number is quick as it is, except beside a single column.
                if value.shape != shape and (np.prod(value.shape) > 1 or shape[1] == 1):
                    node.replace_input_with(place, _in_full(value, shape, node))


def _in_full(value: Any, shape: tuple[int, ...], user: Any) -> Any:
    if value.shape == [shape[0], 1]:
        nodes = [ir.node("Concat", [value] * shape[1], {"axis": 1})]
    else:
        sizes = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, np.int64))})
        nodes = [sizes, ir.node("Expand", [value, sizes.outputs[0]])]
    for node in nodes:
        node.outputs[0].name = f"{node.op_type}_of_{value.name}_for_{user.outputs[0].name}"
    user.prepend(nodes)
    full = nodes[-1].outputs[0]
    full.shape, full.type = ir.Shape(shape), value.type
    return full
