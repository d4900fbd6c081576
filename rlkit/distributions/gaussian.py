"""A diagonal Gaussian over a Box."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rlkit.distributions.base import Backward, Distribution
from rlkit.errors import NonFiniteError

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Envs write "no bound" as 1e10, or as the largest float, about as often as they write infinity.
_LARGEST_REAL_BOUND = 1e9


class Gaussian(Distribution):
    """The model gives the mean, and the spread is a weight of its own.

    Both are in units where -1 and 1 are the bounds, as are log-probability and entropy, so that
    one set of defaults suits any Box. A dimension without two bounds keeps the env's units.
    """

    center: Tensor
    radius: Tensor

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__()
        self.shape = np.shape(low)
        low, high = (np.ravel(bound).astype(np.float64) for bound in (low, high))
        self.size = len(low)
        bounded = (np.maximum(abs(low), abs(high)) < _LARGEST_REAL_BOUND) & (low < high)
        nearest_to_zero = np.clip(0, low, high)
        low, high = np.where(bounded, low, nearest_to_zero - 1), np.where(bounded, high, nearest_to_zero + 1)
        self.register_buffer("center", torch.tensor((high + low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((high - low) / 2, dtype=torch.float32))
        self.log_std = nn.Parameter(torch.zeros(self.size))

    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        return generator.standard_normal((rows, self.size))

    def sample(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, noise: NDArray[Any] | None
    ) -> NDArray[Any]:
        if noise is not None:
            outputs = outputs + np.exp(self.log_std.numpy(force=True)) * noise
        action: NDArray[Any] = self.center.numpy(force=True) + self.radius.numpy(force=True) * outputs
        if not np.isfinite(action).all():
            raise NonFiniteError("The policy gave a NaN or infinite action. Check the model's outputs.")
        return action.reshape(len(action), *self.shape)

    def likeliest(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return (self.center + self.radius * outputs).reshape(-1, *self.shape)

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        scaled = (action.reshape(len(action), self.size) - self.center) / self.radius
        deviation = (scaled - outputs.float()) / self.log_std.exp()
        log_normalizer = self.log_std.sum() + self.size * _HALF_LOG_2PI
        log_prob = -0.5 * deviation.square().sum(1) - log_normalizer
        return log_prob, (log_normalizer + 0.5 * self.size).expand_as(log_prob)

    def score_in_numpy(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, action: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], Backward]:
        log_std, center, radius = (x.numpy(force=True) for x in (self.log_std, self.center, self.radius))
        std = np.exp(log_std)
        scaled = (action.reshape(len(action), self.size) - center) / radius
        deviation = (scaled - outputs) / std
        squared = deviation * deviation
        log_normalizer = log_std.sum() + self.size * _HALF_LOG_2PI
        log_prob = -0.5 * squared.sum(1) - log_normalizer

        def backward(at_log_prob: NDArray[Any], at_entropy: float) -> NDArray[Any]:
            assert self.log_std.grad is not None
            self.log_std.grad.numpy()[:] = at_log_prob @ (squared - 1) + at_entropy * len(action)
            grad: NDArray[Any] = at_log_prob[:, None] * deviation / std
            return grad

        return log_prob, np.full_like(log_prob, log_normalizer + 0.5 * self.size), backward
