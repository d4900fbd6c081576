"""Diagonal Gaussians over a Box: plain, or squashed into its bounds."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlkit.distributions.box import EDGE, Bounds, BoxDistribution

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian(BoxDistribution):
    """The model gives the mean, and the spread is a weight of its own."""

    def __init__(self, low: ArrayLike, high: ArrayLike, log_std: float = 0.0) -> None:
        super().__init__(Bounds(low, high))
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        return self.bounds.action(outputs + self.log_std.exp() * noise)

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self.bounds.action(outputs)

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        return _score(self.bounds.scaled(action), outputs.float(), self.log_std)


class SquashedGaussian(BoxDistribution):
    """The tanh of a `Gaussian`'s sample, so that no action is clipped."""

    nodes: Tensor
    node_weights: Tensor

    def __init__(self, low: ArrayLike, high: ArrayLike, log_std: float = 0.0) -> None:
        super().__init__(Bounds(low, high, needed_by="A squashed Gaussian"))
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))
        # The entropy has no closed form. Gauss-Hermite quadrature gives it with no sampling noise.
        nodes, weights = np.polynomial.hermite_e.hermegauss(16)
        self.register_buffer("nodes", torch.tensor(nodes).float(), persistent=False)
        self.register_buffer("node_weights", torch.tensor(weights / weights.sum()).float(), persistent=False)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        return self.greedy(outputs + self.log_std.exp() * noise, mask)

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self.bounds.action(outputs.tanh())

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        mean, drawn = outputs.float(), self.bounds.scaled(action).clamp(-EDGE, EDGE).atanh()
        log_prob, entropy = _score(drawn, mean, self.log_std)
        at_nodes = log_tanh_slope(mean[..., None] + self.log_std.exp()[:, None] * self.nodes)
        return log_prob - log_tanh_slope(drawn).sum(1), entropy + (at_nodes * self.node_weights).sum((1, 2))


def log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that stays finite far from 0."""
    return 2 * (math.log(2) - x - nn.functional.softplus(-2 * x))


def _score(drawn: Tensor, mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    log_normalizer = log_std.sum() + len(log_std) * HALF_LOG_2PI
    log_prob = -0.5 * ((drawn - mean) / log_std.exp()).square().sum(1) - log_normalizer
    return log_prob, (log_normalizer + 0.5 * len(log_std)).expand_as(log_prob)
