"""Parts of Q-learning's targets, as pure functions of tensors with N rows."""

import torch
from torch import Tensor

_SLOPE = 1e-3


def rescaled(value: Tensor) -> Tensor:
    """Squeezes values about as a square root does (Pohlen et al., 2018), so that rewards need no clipping."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _SLOPE * value


def unrescaled(value: Tensor) -> Tensor:
    # The usual closed form subtracts two numbers near 1, and loses most of float32's digits.
    root = 2 * (value.abs() + 1 + _SLOPE) / ((1 + 4 * _SLOPE * (value.abs() + 1 + _SLOPE)).sqrt() + 1)
    return value.sign() * (root.square() - 1)


def projected(values: Tensor, chances: Tensor, support: Tensor) -> Tensor:
    """The `chances` of `values` [N, atoms], moved onto the even grid `support` (Bellemare et al., 2017)."""
    places = ((values - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    below = places.floor().clamp(max=len(support) - 2)
    share_above, below = chances * (places - below), below.long()
    spread = torch.zeros_like(chances).scatter_add_(1, below, chances - share_above)
    return spread.scatter_add_(1, below + 1, share_above)
