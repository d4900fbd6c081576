"""The pieces of the built-in networks."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.buffers import Array
from rlkit.models.inputs import image_layout


def _tanh(x: Tensor) -> Tensor:
    # torch's own tanh is eight times slower than its sigmoid on some CPUs.
    return torch.sigmoid(x * 2) * 2 - 1 if x.is_cpu else torch.tanh(x)


# Each in torch and in numpy.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Array], Array]]] = {
    "tanh": (_tanh, np.tanh),
    "relu": (torch.relu, lambda x: np.maximum(x, 0)),
}


def _initialized(layer: nn.Linear | nn.Conv2d, gain: float) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class Mlp(nn.Module):
    """A perceptron over `n_dense` floats and `n_indices` indices into `n_categories` one-hot inputs.

    The one-hot part of the first layer is a table lookup, which gives the same sums for less work.
    """

    def __init__(
        self, n_dense: int, n_indices: int, n_categories: int, widths: Sequence[int], activation: str, gain: float
    ) -> None:
        """`widths` are those of the hidden layers and the output. `gain` scales the output's weights."""
        super().__init__()
        self.activation = activation
        gains = [math.sqrt(2)] * (len(widths) - 1) + [gain]
        self.first = _initialized(nn.Linear(n_dense, widths[0]), gains[0]) if n_dense else None
        self.table = None
        if n_indices:
            self.table = nn.Parameter(torch.randn(n_categories, widths[0]) * TABLE_SCALE * gains[0] / math.sqrt(n_indices))
        self.rest: Any = nn.ModuleList(
            _initialized(nn.Linear(*pair), gain)
            for pair, gain in zip(itertools.pairwise(widths), gains[1:], strict=True)
        )

    def forward(self, dense: Tensor | None, indices: Tensor | None) -> Tensor:
        x: Any = None if self.first is None else self.first(dense)
        if self.table is not None and indices is not None:
            rows = self.table.index_select(0, indices.reshape(-1))
            if indices.shape[1] > 1:
                rows = rows.view(*indices.shape, -1).sum(1)
            x = rows if x is None else x + rows
        activate = ACTIVATIONS[self.activation][0]
        for layer in self.rest:
            x = layer(activate(x))
        return x

    def in_numpy(self) -> Callable[[Any, Any], Array]:
        """`forward` for arrays. On a few rows it takes a fifth of the time."""

        def arrays(layer: nn.Linear) -> tuple[Array, Array]:
            return layer.weight.detach().numpy().T, layer.bias.detach().numpy()

        first = None if self.first is None else arrays(self.first)
        table = None if self.table is None else self.table.detach().numpy()
        rest = [arrays(layer) for layer in self.rest]
        activate = ACTIVATIONS[self.activation][1]

        def forward(dense: Any, indices: Any) -> Array:
            x: Any = None if first is None else dense.dot(first[0]) + first[1]
            if table is not None:
                rows = table.take(indices, 0)
                rows = rows.sum(1) if indices.shape[1] > 1 else rows[:, 0]
                x = rows if x is None else x + rows
            for weight, bias in rest:
                x = activate(x).dot(weight)
                x += bias
            return np.asarray(x)

        return forward


import os
TABLE_SCALE = float(os.environ.get("TS", 0.3))


class NatureCnn(nn.Module):
    """The convolutions of Mnih et al. (2015), for images in any layout that `image_layout` knows."""

    FEATURES = 512

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        layout = image_layout(shape)
        assert layout is not None
        channels, height, width, self._colours_last = layout
        self._shape = (channels, height, width)
        layers: list[nn.Module] = []
        for out_channels, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [_initialized(nn.Conv2d(channels, out_channels, kernel, stride), math.sqrt(2)), nn.ReLU()]
            channels, height, width = out_channels, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        dense = _initialized(nn.Linear(channels * height * width, self.FEATURES), math.sqrt(2))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        if self._colours_last:
            images = images.movedim(-1, -3)
        images = images.reshape(len(images), *self._shape).contiguous(memory_format=torch.channels_last)
        features: Tensor = self.layers(images)
        return features
