"""A Beta distribution for each dimension of a Box."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rlkit.distributions.box import EDGE, Bounds, BoxDistribution

# Noise is drawn before the shapes are known, so rejection gets a fixed number of tries. Each passes
# 95% of the time or more, and one draw in three million keeps a try that did not.
_TRIES = 5


class Beta(BoxDistribution):
    """The model gives all alphas and then all betas, before 1 + softplus, so that there is one peak.

    The greedy action is the mean.
    """

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(Bounds(low, high, needed_by="A Beta distribution"))
        self.size = 2 * self.bounds.size
        self.noise_size = self.size * 3 * _TRIES

    def sample(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, noise: NDArray[Any] | None
    ) -> NDArray[Any]:
        shapes = 1 + np.logaddexp(0, outputs)
        up, down = np.split(shapes if noise is None else _gamma(shapes, noise), 2, 1)
        return self.bounds.action_in_numpy((up - down) / (up + down))

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        alpha, beta = _shapes(outputs)
        return self.bounds.action((alpha - beta) / (alpha + beta))

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        (alpha, beta), x = _shapes(outputs), self.bounds.scaled(action).clamp(-EDGE, EDGE)
        total = alpha + beta
        # The 2 is the width from -1 to 1.
        log_normalizer = alpha.lgamma() + beta.lgamma() - total.lgamma() + np.log(2)
        log_prob = (alpha - 1) * torch.log((1 + x) / 2) + (beta - 1) * torch.log((1 - x) / 2) - log_normalizer
        entropy = log_normalizer + (total - 2) * total.digamma()
        entropy = entropy - (alpha - 1) * alpha.digamma() - (beta - 1) * beta.digamma()
        return log_prob.sum(1), entropy.sum(1)


def _shapes(outputs: Tensor) -> tuple[Tensor, ...]:
    return (1 + nn.functional.softplus(outputs.float())).chunk(2, 1)


def _gamma(shapes: NDArray[Any], noise: NDArray[Any]) -> NDArray[Any]:
    """Gamma variates for shapes of at least 1 (Marsaglia and Tsang, 2000), from normal noise."""
    normal, *pair = noise.reshape(*shapes.shape, 3, _TRIES).transpose(2, 0, 1, 3)
    log_uniform = -(pair[0] ** 2 + pair[1] ** 2) / 2
    d = shapes[..., None] - 1 / 3
    cube = np.maximum((1 + normal / np.sqrt(9 * d)) ** 3, 1e-30)
    passes = log_uniform < normal**2 / 2 + d * (1 - cube + np.log(cube))
    first: NDArray[Any] = np.take_along_axis(d * cube, passes.argmax(2)[..., None], 2)[..., 0]
    return first
