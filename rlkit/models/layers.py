"""Building blocks of the networks: a memory check, weight initialisation, a fast linear layer and an MLP."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlkit import private_apis
from rlkit.buffers import require_memory
from rlkit.models.activations import ACTIVATIONS

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

HIDDEN_GAIN = math.sqrt(2)
# Embeddings that start near 0 differ only by what is learned. On Taxi, ten times this learns worse routes.
_EMBEDDING_INIT_SCALE = 0.03
# A float32 weight, its gradient and Adam's two moments. Orthogonal initialisation needs no more than that.
_BYTES_PER_WEIGHT = 4 * 4

# For smaller products, calling oneDNN costs more than it saves.
_ONEDNN_MIN_MULTIPLICATIONS = 2**21
# oneDNN is faster where the default BLAS leaves AVX-512 unused. With only AVX2 it takes 10% longer.
_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def require_room_for(weights: Mapping[str, int]) -> None:
    """Raises if layers with these numbers of weights would not fit in memory. Call before building them."""
    needs = {name: _BYTES_PER_WEIGHT * count for name, count in weights.items()}
    require_memory("the model", needs, "Use smaller layers: {:.2%} of these weights would fit.".format)


def orthogonal(layer: Layer, gain: float = HIDDEN_GAIN) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def _can_bypass(layer: nn.Linear, x: Tensor) -> bool:
    """Whether oneDNN can replace `layer(x)`: x is a matrix on the CPU, with no hooks or autocast to skip."""
    return (
        x.is_cpu and x.ndim == 2 and not (private_apis.has_hooks(layer) or torch.is_autocast_enabled("cpu"))
    )


def _gains_from_onednn(multiplications: int) -> bool:
    return multiplications >= _ONEDNN_MIN_MULTIPLICATIONS and _ONEDNN_IS_FASTER


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """Returns `layer(x)`, computed by oneDNN where that is faster."""
    if torch.compiler.is_compiling() or type(layer) is not nn.Linear:
        return layer(x)  # type: ignore[no-any-return]
    if _gains_from_onednn(x.numel() * layer.out_features) and _can_bypass(layer, x):
        return _OneDnnLinear.apply(x, layer.weight, layer.bias)  # type: ignore[no-any-return, no-untyped-call]
    return layer(x)  # type: ignore[no-any-return]


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return private_apis.onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            private_apis.onednn_linear(grad, weight.t()) if for_x else None,
            private_apis.onednn_linear(grad.t(), x.t()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def in_float32(layer: nn.Module, x: Tensor) -> Tensor:
    """Runs an output layer in float32 even under autocast, because bfloat16 keeps only three digits."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if is_on else nullcontext():
        return layer(x.float())  # type: ignore[no-any-return]


class Mlp(nn.Module):
    """An MLP over `n_dense` floats and discrete inputs, of which input i has `categories[i]` values.

    The first layer looks discrete inputs up in a table, which is equivalent to one-hot encoding but cheaper.
    `widths` are the sizes of the hidden layers and the output, and `gain` scales the output's weights.
    Without a gain, layers use torch's default initialisation, which suits Q-learning better than orthogonal.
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
            std = _EMBEDDING_INIT_SCALE * gains[0] / math.sqrt(len(categories))
            self.table = nn.Parameter(std * torch.randn(sum(categories), widths[0]))
        self.layers: Any = nn.ModuleList(
            orthogonal(nn.Linear(n_in, n_out), layer_gain) if gain else nn.Linear(n_in, n_out)
            for (n_in, n_out), layer_gain in zip(itertools.pairwise([n_dense, *widths]), gains, strict=True)
            if n_in
        )

    def forward(self, dense: Tensor | None, indices: Tensor | None) -> Tensor:
        """`dense` is [N, n_dense]. `indices` is [N, len(categories)], and holds row numbers of the table."""
        x: Any = dense
        embedded = (
            None
            if self.table is None or indices is None
            else nn.functional.embedding(indices, self.table).sum(1)
        )
        if dense is None:
            x, embedded = embedded, None
        for number, layer in enumerate(self.layers, 1):
            x = x if x is dense else ACTIVATIONS[self.activation].function(x)
            x = in_float32(layer, x) if number == len(self.layers) else linear(layer, x)
            if embedded is not None:
                x, embedded = x + embedded, None
        return x  # type: ignore[no-any-return]
