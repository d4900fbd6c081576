"""Losses and their diagnostics, as pure functions of [N] tensors."""

import torch
from torch import Tensor


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's pessimistic surrogate, negated. `log_ratio` is log(new / old) of the action's probability."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage).mean()


def approx_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old || new) that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip_range: float) -> Tensor:
    return (log_ratio.expm1().abs() > clip_range).float().mean()
