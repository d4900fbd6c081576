"""Decompositions of the operations that onnxruntime runs slowly or incorrectly.

Each returns NotImplemented where the original operation is as good. ReLU's gradient multiplies by 0 or 1
instead of selecting, so an infinite gradient that torch would drop becomes NaN. A caller that finds a NaN in
a gradient should recompute the gradient eagerly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit import private_apis

aten = torch.ops.aten


def _relu_backward(grad: Tensor, output: Tensor, threshold: float) -> Tensor:
    return grad * (output > threshold).to(grad.dtype)


def _tanh_backward(grad: Tensor, output: Tensor) -> Tensor:
    return grad * (1 - output * output)


def _embedding_backward(grad: Tensor, indices: Tensor, size: int, padding: int, by_frequency: bool) -> object:
    if padding >= 0 or by_frequency:
        return NotImplemented
    table = grad.new_zeros((size, grad.shape[-1]))
    return table.index_put([indices.flatten()], grad.reshape(-1, grad.shape[-1]), accumulate=True)


def _sigmoid(x: Tensor) -> Tensor:
    """onnxruntime's sigmoid returns 0 below about -18, and the logarithm of that is infinite."""
    return 1 / (1 + (-x).exp())


def _sum(
    x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> object:
    if not dims or x.dtype != torch.float32 or dtype or not x.ndim:
        return NotImplemented
    if all(x.shape[dim] == 1 for dim in dims):
        return x.view(x.shape) if keepdim else x.squeeze(tuple(dims))
    if len(dims) > 1 or (dim := dims[0] % x.ndim) != x.ndim - 2:
        return NotImplemented
    total = x.new_ones((1, x.shape[dim])) @ x
    return total if keepdim else total.squeeze(dim)


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """onnxruntime 1.32 is wrong for a transposed matrix times a vector, but right for a one-column matrix."""
    return (matrix @ vector.unsqueeze(1)).squeeze(1)


def _power(x: Tensor, exponent: float) -> object:
    if not x.is_floating_point() or exponent not in (1, 2):
        return NotImplemented
    return x * x if exponent == 2 else x.view(x.shape)


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, start, min(size, x.shape[dim] - start)) for start in range(0, x.shape[dim], size)]


def _has_many_short_rows(x: Tensor, dim: int) -> bool:
    """onnxruntime's log_softmax and gather have a high cost per row."""
    return (
        x.ndim == 2 and dim % 2 == 1 and x.dtype == torch.float32 and len(x) >= 1024 and 0 < x.shape[1] <= 8
    )


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> object:
    if not _has_many_short_rows(x, dim):
        return NotImplemented
    shifted = x - x.amax(1, keepdim=True)
    return shifted - shifted.exp().sum(1, keepdim=True).log()


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> object:
    if not _has_many_short_rows(x, dim) or index.shape != (len(x), 1):
        return NotImplemented
    return x.T.gather(0, index.reshape(1, -1)).reshape(-1, 1)


DECOMPOSITIONS: dict[Any, Callable[..., object]] = {
    aten.threshold_backward.default: _relu_backward,
    aten.tanh_backward.default: _tanh_backward,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.sum.dim_IntList: _sum,
    aten.mv.default: _matrix_vector,
    aten.pow.Tensor_Scalar: _power,
    aten.split.Tensor: _split,
    aten.sigmoid.default: _sigmoid,
    aten._log_softmax.default: _log_softmax,
    aten.gather.default: _gather,
    **private_apis.stock_decompositions([aten.addmv]),  # into mv
    # The ONNX exporter's versions of the first three overflow, and it does not support the other two.
    **private_apis.stock_decompositions(
        [
            aten.logaddexp,
            aten.log_sigmoid_forward,
            aten.binary_cross_entropy_with_logits,
            aten.silu_backward,
            aten.mish_backward,
        ]
    ),
}
