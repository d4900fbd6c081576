"""Losses and their diagnostics, as pure functions of [N] tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip_range: Any) -> Tensor:
    """Each row's pessimistic surrogate, negated. `log_ratio` is the log of new over old probability."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


def clipped_policy_gradient(log_ratio: Array, advantage: Array, clip_range: float) -> Array:
    """The gradient of `clipped_policy_loss` at `log_ratio`, for arrays."""
    ratio = np.exp(log_ratio)
    is_clipped = (ratio - 1) * np.sign(advantage) > clip_range
    return np.where(is_clipped, 0, -ratio * advantage)


def approx_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old || new) that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip_range: float) -> Tensor:
    return (log_ratio.expm1().abs() > clip_range).float().mean()
