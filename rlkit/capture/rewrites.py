"""Queries on an ONNX graph's values, and rewrites of its nodes into forms that onnxruntime runs faster."""

from typing import Any

import numpy as np
from onnxscript import ir

from rlkit.buffers import Array

RESHAPES = "Reshape", "Squeeze", "Unsqueeze", "Identity"
# Apart from reshapes, a node with fewer rows of output is left as it is.
_MIN_ROWS_TO_REWRITE = 128
# Rows with up to this many columns are faster to expand than to broadcast.
_MAX_COLUMNS_TO_EXPAND = 8
_BROADCASTING_OPS = {
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}


def has_fixed_shape(value: Any) -> bool:
    is_tensor = value is not None and isinstance(value.type, ir.TensorType)
    return is_tensor and value.shape is not None and value.shape.is_static()


def inputs_of(value: ir.Value, *operations: str) -> tuple[Any, ...]:
    """Returns the inputs of the node that produces `value` if it is one of `operations`, or else ()."""
    node = value.producer()
    return tuple(node.inputs) if node is not None and node.op_type in operations else ()


def only_user(value: Any) -> Any:
    """Returns the node that reads `value`, if there is exactly one and `value` is not a graph output."""
    return value.uses()[0].node if len(value.uses()) == 1 and not value.is_graph_output() else None


def constant(value: ir.Value) -> Array | None:
    """Returns the value's array if it is a constant, or else None."""
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def number(value: ir.Value) -> float | None:
    """Returns the value as a float if it is a constant with one element, or else None."""
    array = constant(value)
    return None if array is None or array.size != 1 else float(array.item())


def rewrite(graph: Any) -> None:
    """Applies all of the rewrites below, in place."""
    for node in list(graph):
        if not all(map(has_fixed_shape, (*node.inputs, *node.outputs))):
            continue
        shape = tuple(node.outputs[0].shape)
        if node.op_type in RESHAPES:
            _skip_needless_reshapes(node.outputs[0])
        if node.op_type in ("GatherElements", "ScatterElements"):
            _index_whole_rows(node)
        if not shape or shape[0] < _MIN_ROWS_TO_REWRITE or 0 in shape:
            continue
        if node.op_type == "Gather" and all(len(each.shape) == 1 for each in node.inputs):
            node.op_type = "GatherElements"
        elif node.op_type == "Add":
            _scatter_instead(node, shape)
        if node.op_type in _BROADCASTING_OPS:
            _choose_broadcasts(node, shape)


def _skip_needless_reshapes(result: ir.Value) -> None:
    source = result
    while (inputs := inputs_of(source, *RESHAPES)) and not result.is_graph_output():
        if (source := inputs[0]).shape == result.shape:
            result.replace_all_uses_with(source)
            return


def _index_whole_rows(node: Any) -> None:
    """A graph network repeats one index along each row. Moving whole rows is up to 10 times as fast."""
    data, index = node.inputs[:2]
    column: Any = next(iter(inputs_of(index, "Expand")), None)
    if not has_fixed_shape(column) or len(data.shape) != 2 or node.attributes.get_int("axis", 0) % 2:
        return
    is_wide = index.shape[1] == data.shape[1] > _MAX_COLUMNS_TO_EXPAND
    if is_wide and column.shape == [index.shape[0], 1] and column.dtype == ir.DataType.INT64:
        node.op_type = node.op_type.replace("Elements", "ND")
        node.attributes.pop("axis", None)
        node.replace_input_with(1, column)


def _scatter_instead(node: Any, shape: tuple[int, ...]) -> None:
    """Turns x + scatter_add(zeros, ...), as in a gather's gradient, into scatter_add(x, ...)."""
    for scattered, other in (node.inputs, node.inputs[::-1]):
        if not ((inputs := inputs_of(scattered, "ScatterElements")) and only_user(scattered)):
            continue
        attributes = scattered.producer().attributes
        adds = attributes.get_string("reduction") == "add"
        if adds and _is_zero(inputs[0]) and other.shape == scattered.shape == shape:
            node.op_type = "ScatterElements"
            node.attributes.update(attributes)
            node.resize_inputs(3)
            for index, value in enumerate((other, *inputs[1:])):
                node.replace_input_with(index, value)
            return


def _is_zero(value: Any) -> bool:
    if inputs_of(value, "ConstantOfShape"):
        return "value" not in value.producer().attributes
    return (array := constant(value)) is not None and not array.any()


def _choose_broadcasts(node: Any, shape: tuple[int, ...]) -> None:
    """Broadcasts long rows and expands short ones. Broadcasting costs as much per row as 50 additions."""
    for index, value in enumerate(node.inputs):
        expanded = inputs_of(value, "Expand")
        is_repeated = expanded and has_fixed_shape(expanded[0])
        if is_repeated and any(each.shape == shape for each in node.inputs if each is not value):
            node.replace_input_with(index, value := expanded[0])
        # Broadcasting a scalar is fast, unless the result has a single column.
        is_fast = value.shape == shape or (np.prod(value.shape) == 1 and shape[-1] > 1)
        if len(shape) == 2 and shape[1] <= _MAX_COLUMNS_TO_EXPAND and not is_fast:
            node.replace_input_with(index, _expanded(value, shape, node, index))


def _expanded(value: ir.Value, shape: tuple[int, ...], user: ir.Node, index: int) -> ir.Value:
    if value.shape == [shape[0], 1]:
        nodes = [ir.node("Concat", [value] * shape[1], {"axis": 1})]
    else:
        sizes = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, np.int64))})
        nodes = [sizes, ir.node("Expand", [value, sizes.outputs[0]])]
    for node in nodes:
        node.outputs[0].name = f"{node.op_type}_{index}_for_{user.outputs[0].name}"
    user.prepend(nodes)
    full = nodes[-1].outputs[0]
    full.shape, full.type = ir.Shape(shape), value.type
    return full
