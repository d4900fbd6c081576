"""Questions about the values in an ONNX graph."""

from typing import Any

from onnxscript import ir

RESHAPES = "Reshape", "Squeeze", "Unsqueeze", "Identity"


def has_fixed_shape(value: Any) -> bool:
    is_tensor = value is not None and isinstance(value.type, ir.TensorType)
    return is_tensor and value.shape is not None and value.shape.is_static()


def inputs_of(value: Any, *operations: str) -> tuple[Any, ...]:
    """The inputs of the node that gives `value`, if that node is one of `operations`. Otherwise empty."""
    node = value.producer()
    return tuple(node.inputs) if node is not None and node.op_type in operations else ()


def only_user(value: Any) -> Any:
    return value.uses()[0].node if len(value.uses()) == 1 and not value.is_graph_output() else None


def constant(value: Any) -> Any:
    """Its array, or None."""
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def number(value: Any) -> float | None:
    array = constant(value)
    return None if array is None or array.size != 1 else float(array.item())
