"""Losses and their diagnostics, as pure functions of tensors with N rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array

_SLOPE = 1e-3


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip_range: Any) -> Tensor:
    """Each row's pessimistic surrogate, negated. `log_ratio` is the log of new over old probability."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


def clipped_policy_gradient(log_ratio: Array, advantage: Array, clip_range: float) -> Array:
    """The gradient of `clipped_policy_loss` at `log_ratio`, for arrays."""
    ratio = np.exp(log_ratio)
    is_clipped = (ratio - 1) * np.sign(advantage) > clip_range
    return np.where(is_clipped, 0, -ratio * advantage)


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


def approx_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old || new) that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip_range: float) -> Tensor:
    return (log_ratio.expm1().abs() > clip_range).float().mean()
