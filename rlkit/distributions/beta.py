"""A Beta distribution for each dimension of a Box."""

import math

import torch
from numpy.typing import ArrayLike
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

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        up, down = _gamma(torch.cat(_shapes(outputs), 1), noise).chunk(2, 1)
        return self.bounds.action((up - down) / (up + down))

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        alpha, beta = _shapes(outputs)
        return self.bounds.action((alpha - beta) / (alpha + beta))

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        (alpha, beta), x = _shapes(outputs), self.bounds.scaled(action).clamp(-EDGE, EDGE)
        total = alpha + beta
        # The 2 is the width from -1 to 1.
        log_normalizer = alpha.lgamma() + beta.lgamma() - total.lgamma() + math.log(2)
        log_prob = (alpha - 1) * torch.log((1 + x) / 2) + (beta - 1) * torch.log((1 - x) / 2) - log_normalizer
        entropy = log_normalizer + (total - 2) * total.digamma()
        entropy = entropy - (alpha - 1) * alpha.digamma() - (beta - 1) * beta.digamma()
        return log_prob.sum(1), entropy.sum(1)


def _shapes(outputs: Tensor) -> tuple[Tensor, ...]:
    return (1 + nn.functional.softplus(outputs.float())).chunk(2, 1)


def _gamma(shapes: Tensor, noise: Tensor) -> Tensor:
    """Gamma variates for shapes of at least 1 (Marsaglia and Tsang, 2000), from normal noise."""
    normal, *pair = noise.reshape(*shapes.shape, 3, _TRIES).unbind(2)
    log_uniform = -(pair[0].square() + pair[1].square()) / 2
    d = shapes[..., None] - 1 / 3
    cube = ((1 + normal / (9 * d).sqrt()) ** 3).clamp(min=1e-30)
    passes = log_uniform < normal.square() / 2 + d * (1 - cube + cube.log())
    return (d * cube).gather(2, passes.float().argmax(2, keepdim=True))[..., 0]
