"""A perceptron over floats and discrete values."""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.models.init import HIDDEN_GAIN, orthogonal, require_room_for
from rlkit.models.linear import linear

# In place, as nothing else needs a layer's output.
ACTIVATIONS = {"tanh": torch.tanh_, "relu": torch.relu_}

# Rows that start near 0 differ only by what is learned. On Taxi, ten times this ends on worse routes.
_TABLE_SCALE = 0.03


def in_float32(layer: nn.Module, x: Tensor) -> Tensor:
    """For outputs, even under autocast: bfloat16 would leave values and logits three digits."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if is_on else nullcontext():
        return layer(x.float())  # type: ignore[no-any-return]


class Mlp(nn.Module):
    """Takes `n_dense` floats, and indices that each pick one of `categories[i]` one-hot inputs.

    The one-hot part of the first layer is a table lookup, which gives the same sums for less work.
    `widths` are those of the hidden layers and the output, and `gain` scales the output's weights. Without
    a gain, all layers start as torch's do, which suits Q-learning better than orthogonal ones.
    """

    def __init__(
        self,
        n_dense: int,
        categories: Sequence[int],
        widths: Sequence[int],
        activation: str,
        gain: float | None,
    ) -> None:
        super().__init__()
        sizes = enumerate(itertools.pairwise([n_dense + sum(categories), *widths]), 1)
        require_room_for({f"layer {i}, from {a:,} inputs to {b:,}": a * b for i, (a, b) in sizes})
        self.activation = activation
        gains = [HIDDEN_GAIN] * (len(widths) - 1) + [gain or 1.0]
        self.table = None
        if categories:
            spread = _TABLE_SCALE * gains[0] / math.sqrt(len(categories))
            self.table = nn.Parameter(spread * torch.randn(sum(categories), widths[0]))
        self.layers: Any = nn.ModuleList(
            orthogonal(nn.Linear(n_in, n_out), layer_gain) if gain else nn.Linear(n_in, n_out)
            for (n_in, n_out), layer_gain in zip(itertools.pairwise([n_dense, *widths]), gains, strict=True)
            if n_in
        )

    def forward(self, dense: Tensor | None, indices: Tensor | None) -> Tensor:
        """From `dense` [N, n_dense] and `indices` [N, len(categories)], which are rows of the table."""
        x: Any = dense
        looked_up = (
            None
            if self.table is None or indices is None
            else nn.functional.embedding(indices, self.table).sum(1)
        )
        if dense is None:
            x, looked_up = looked_up, None
        for number, layer in enumerate(self.layers, 1):
            x = x if x is dense else ACTIVATIONS[self.activation](x)
            x = in_float32(layer, x) if number == len(self.layers) else linear(layer, x)
            if looked_up is not None:
                x, looked_up = x + looked_up, None
        return x  # type: ignore[no-any-return]
