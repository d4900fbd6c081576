"""Finds an ONNX graph's matrix products, and fuses each with the activation or gradient that follows."""

from dataclasses import dataclass, replace
from typing import Any

from onnxscript import ir

from rlkit.capture.rewrites import RESHAPES, has_fixed_shape, inputs_of, number, only_user
from rlkit.capture.step import Kind

# The kernel transposes the weights on every call, which pays off only with enough rows. It is also fast only
# while the weights fit in the cache.
_MIN_ROWS, _WEIGHTS_PER_ROW, _MAX_WEIGHTS = 32, 2**11, 2**19


@dataclass(frozen=True)
class Product:
    """c [m, n] from a [m, k] and b [k, n], as in a `Step`. These are `ir.Value`s, maybe of other shapes."""

    m: int
    k: int
    n: int
    a: Any
    b: Any
    c: Any
    sums_rows: bool
    """Whether k is the batch dimension, as in a weight's gradient. If so, a is stored as [k, m]."""
    transposes_b: bool
    bias: Any = None
    kind: Kind = Kind.PLAIN
    y: Any = None
    fill: float = 0.0

    @property
    def rows(self) -> int:
        return self.k if self.sums_rows else self.m

    @property
    def size(self) -> int:
        """The number of multiplications."""
        return self.m * self.k * self.n

    @property
    def operands(self) -> list[Any]:
        return [each for each in (self.a, self.b, self.bias, self.y) if each is not None]


def find_products(graph: ir.Graph) -> dict[ir.Value, Product]:
    """The products and masks that the kernel runs faster than onnxruntime, keyed by their results."""
    products = {each.c: each for each in map(_fused, filter(None, map(_product, graph)))}
    # onnxruntime is very slow at masking. A mask next to a product can join that product's stage.
    inputs = {each.a for each in products.values()}
    masks = [each for each in map(_masking, graph) if each and (each.a in products or each.c in inputs)]
    return products | {each.c: each for each in masks}


def _masking(node: Any) -> Product | None:
    if node.op_type != "Where" or not has_fixed_shape(c := node.outputs[0]) or len(c.shape) != 2:
        return None
    (mask, a, other), (m, n) = node.inputs, c.shape
    if (fill := number(other)) is None or not mask.shape == a.shape == c.shape:
        return None
    return Product(m, 1, n, a, None, c, False, False, None, Kind.MASK, mask, fill)


def _product(node: Any) -> Product | None:
    if node.op_type not in ("Gemm", "MatMul") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    (left, right), bias = node.inputs[:2], (*node.inputs, None)[2]
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    if any(each.value != plain[name] for name, each in node.attributes.items()):
        return None
    if not all(has_fixed_shape(each) and len(each.shape) == 2 for each in (left, right)):
        return None
    (m, k), n = left.shape, right.shape[1]
    (a, transposes_a), (b, transposes_b) = _untransposed(left), _untransposed(right)
    product = Product(m, k, n, a, b, node.outputs[0], transposes_a or m == 1, transposes_b, bias)
    if product.sums_rows and (transposes_b or bias is not None):
        return None
    if bias is not None and bias.shape not in ([n], [1, n]):
        return None
    max_weights = min(_MAX_WEIGHTS, _WEIGHTS_PER_ROW * product.rows)
    return product if product.rows >= _MIN_ROWS and 0 < product.size <= product.rows * max_weights else None


def _untransposed(value: Any) -> tuple[ir.Value, bool]:
    """Skips Transpose nodes. Returns the value that stores the matrix, and whether it is transposed."""
    is_transposed = False
    while _is_transposition(value.producer()):
        value, is_transposed = value.producer().inputs[0], not is_transposed
    return value, is_transposed


def _fused(product: Product) -> Product:
    """Fuses the reshapes and the activation that follow a product into it."""
    if not (node := only_user(product.c)) or not has_fixed_shape(result := node.outputs[0]):
        return product
    if node.op_type in RESHAPES:
        return _fused(replace(product, c=result))
    if _is_transposition(node) and _is_transposition(back := only_user(result)):
        return _fused(replace(product, c=back.outputs[0]))
    kind, y = _activation(node, product.c)
    if kind == Kind.PLAIN or product.kind != Kind.PLAIN or product.sums_rows:
        return product
    return _fused(replace(product, c=result, kind=kind, y=y))


def _activation(node: Any, z: ir.Value) -> tuple[Kind, ir.Value | None]:
    """Returns the kind of step that `node` applies to z, and for a gradient the activation's output y.

    Gradients are matched in the form that `decompositions` writes.
    """
    if node.op_type in ("Tanh", "Relu"):
        return Kind[node.op_type.upper()], None
    slope = node.inputs[1] if node.op_type == "Mul" else z
    match inputs_of(slope, "Sub"), inputs_of(slope, "Cast"):
        case (one, square), _ if number(one) == 1 and (y := inputs_of(square, "Mul")) and y[0] is y[1]:
            kind = Kind.TANH_GRADIENT
        case _, (is_positive,) if (y := inputs_of(is_positive, "Greater")) and number(y[1]) == 0:
            kind = Kind.RELU_GRADIENT
        case _:
            return Kind.PLAIN, None
    fits = y[0].dtype == z.dtype and y[0].shape == z.shape == node.outputs[0].shape
    return (kind, y[0]) if fits else (Kind.PLAIN, None)


def _is_transposition(node: ir.Node | None) -> bool:
    return (
        node is not None
        and node.op_type == "Transpose"
        and list(node.attributes.get_ints("perm", ())) == [1, 0]
    )
