"""Large dense layers on a CPU through oneDNN, where that beats torch's default BLAS."""

from typing import Any

import torch
from torch import Tensor, nn

# Below this many multiplications, the call costs more than it saves.
_LEAST_FOR_ONEDNN = 2**21
# It gains where the default BLAS leaves AVX-512 unused. With AVX2 alone it takes a tenth longer.
_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def _is_plain(layer: nn.Linear, x: Tensor) -> bool:
    """Whether nothing is lost by going round the layer's own call."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return x.is_cpu and x.ndim == 2 and not (any(hooks) or torch.is_autocast_enabled("cpu"))


def _gains_from_onednn(multiplications: int) -> bool:
    return multiplications >= _LEAST_FOR_ONEDNN and _ONEDNN_IS_FASTER


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x)`"""
    if torch.compiler.is_compiling() or type(layer) is not nn.Linear:
        return layer(x)  # type: ignore[no-any-return]
    if _gains_from_onednn(x.numel() * layer.out_features) and _is_plain(layer, x):
        return _Linear.apply(x, layer.weight, layer.bias)  # type: ignore[no-any-return, no-untyped-call]
    return layer(x)  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _by_onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _by_onednn(grad, weight.t()) if for_x else None,
            _by_onednn(grad.t(), x.t()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
