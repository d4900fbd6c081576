"""A perceptron's forward and backward passes in numpy. `Mlp` is the reference that they must equal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlkit.buffers import Array
from rlkit.models.features import Features, side_by_side
from rlkit.models.inputs import Input
from rlkit.models.linear import by_onednn, gains_from_onednn
from rlkit.models.mlp import Mlp

# Above this many multiplications numpy's BLAS starts threads of its own, which rlkit cannot limit.
_MOST_FOR_NUMPY = 2**18


def _matmul(a: Array, b: Array, out: Array | None = None) -> Any:
    if a.size * b.shape[1] <= _MOST_FOR_NUMPY:
        return a.dot(b, out)
    if gains_from_onednn(a.size * b.shape[1]):
        product = by_onednn(torch.from_numpy(a), torch.from_numpy(b.T)).numpy()
        if out is not None:
            out[:] = product
        return product
    target = None if out is None else torch.from_numpy(out)
    return torch.mm(torch.from_numpy(a), torch.from_numpy(b), out=target).numpy()


def _relu_in_place(x: Array) -> Array:
    torch.from_numpy(x).relu_()  # four times as fast as numpy's maximum with a scalar
    return x


class NumpyFeatures:
    """`Features` that have no weights, from the leaves of raw observations."""

    def __init__(self, inputs: Sequence[Input], features: Features) -> None:
        self._vectors = [(i, inputs[i].in_numpy()) for i in features.vector_leaves]
        self._indices = [(i, inputs[i].in_numpy()) for i in features.index_leaves]
        self._offsets = features.offsets.numpy()

    def __call__(self, observation: Sequence[Array]) -> tuple[Any, Any]:
        dense = indices = None
        if self._vectors:
            dense = side_by_side([prepare(observation[i]) for i, prepare in self._vectors], np.concatenate)
        if self._indices:
            indices = side_by_side([prepare(observation[i]) for i, prepare in self._indices], np.concatenate)
            indices += self._offsets
        return dense, indices


class NumpyMlp:
    """Works on views of `mlp`'s parameters, and of their gradients where they have some."""

    def __init__(self, mlp: Mlp) -> None:
        self._is_tanh = mlp.activation == "tanh"
        self._table = None if mlp.table is None else mlp.table.detach().numpy()
        self._layers = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in mlp.layers]
        self._mlp = mlp
        self._grads: list[tuple[Array, Array]] = []

    def forward(self, dense: Array | None, indices: Array | None) -> Array:
        x: Any = None
        if self._table is not None and indices is not None:
            rows = self._table.take(indices, 0)
            x = rows.sum(1) if indices.shape[1] > 1 else rows[:, 0]
        self._dense, self._indices, self._layer_inputs = dense, indices, []
        for weight, bias in self._layers:
            if dense is not None:
                layer_input, looked_up, dense = dense, x, None
            else:
                layer_input, looked_up = np.tanh(x, x) if self._is_tanh else _relu_in_place(x), None
            self._layer_inputs.append(layer_input)
            x = _matmul(layer_input, weight.T)
            x += bias
            if looked_up is not None:
                x += looked_up
        return x  # type: ignore[no-any-return]

    def backward(self, grad: Array) -> None:
        """From the gradient at the last `forward`'s output, fill the parameters' zeroed gradients."""
        if not self._grads:
            self._grads = [
                (layer.weight.grad.numpy(), layer.bias.grad.numpy()[None]) for layer in self._mlp.layers
            ]
        ones = np.ones((1, len(grad)), np.float32)
        for i in reversed(range(len(self._layers))):
            layer_input, (weight_grad, bias_grad) = self._layer_inputs[i], self._grads[i]
            _matmul(grad.T, layer_input, weight_grad)
            _matmul(ones, grad, bias_grad)
            if layer_input is not self._dense:
                weight = self._layers[i][0]
                grad = _matmul(grad, weight)
                grad *= self._slope(layer_input)
        if self._indices is not None:
            table_grad: Any = self._mlp.table.grad  # type: ignore[union-attr]
            for column in self._indices.T:
                table_grad.index_add_(0, torch.from_numpy(column), torch.from_numpy(grad))

    def slope_at_inputs(self, rows: Array) -> Array:
        """For these rows of the last `forward`, the gradient of its one output at the dense inputs."""
        (weight, _), *earlier = reversed(self._layers)
        grad: Array = weight
        for (weight, _), activated in zip(earlier, self._layer_inputs[:0:-1], strict=True):
            grad = _matmul(grad * self._slope(activated[rows]), weight)
        return grad

    def _slope(self, activated: Array) -> Any:
        """The activation's derivative, written over its output, which is not needed again."""
        if not self._is_tanh:
            return activated > 0
        return np.subtract(1, np.multiply(activated, activated, activated), activated)
