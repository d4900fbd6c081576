"""Distributions over a Box: a Gaussian, plain or squashed, and a Beta. All work in the units of `Bounds`."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rlkit.distributions.base import Distribution
from rlkit.errors import UsageError

# Envs write "no bound" as 1e10, or as the largest float, about as often as they write infinity.
_LARGEST_REAL_BOUND = 1e9
# The nearest that float32 gets to a bound, with room for the rounding of scaling there and back.
EDGE = 1 - 1e-6

Floats = NDArray[np.float64]
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Noise is drawn before the shapes are known, so rejection gets a fixed number of tries. Each passes
# 95% of the time or more, and one draw in three million keeps a try that did not.
_TRIES = 5


class Bounds(torch.nn.Module):
    """Converts between a Box's own units and flat ones in which its bounds are -1 and 1.

    So one set of defaults suits any Box. A dimension without two bounds keeps the env's units.
    """

    center: Tensor
    radius: Tensor

    def __init__(self, low: ArrayLike, high: ArrayLike, needed_by: str | None = None) -> None:
        super().__init__()
        self.shape = np.shape(low)
        low, high = (np.ravel(bound).astype(np.float64) for bound in (low, high))
        self.size = len(low)
        bounded = np.maximum(abs(low), abs(high)) < _LARGEST_REAL_BOUND
        if needed_by and not bounded.all():
            raise UsageError(
                f"{needed_by} needs bounds on every action, and dimension {bounded.argmin()} has none. "
                "Give the Box bounds, or use PPO with its default Gaussian."
            )
        bounded &= low < high
        self.confines = needed_by is not None
        """Whether the policy's actions stay within them."""
        self._limits, self._zero = (low, high), np.clip(0, low, high)
        self._low, self._high = (
            np.where(bounded, low, self._zero - 1),
            np.where(bounded, high, self._zero + 1),
        )
        self._extent = np.maximum(self._high - self._zero, self._zero - self._low)
        self.register_buffer("center", torch.tensor((self._high + self._low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((self._high - self._low) / 2, dtype=torch.float32))

    def narrow_to(self, reach: Floats) -> None:
        """Let -1 and 1 lie only this share of the way from the action nearest to 0 to the farther bound."""
        low = np.maximum(self._low, self._zero - reach * self._extent)
        high = np.minimum(self._high, self._zero + reach * self._extent)
        self.center.copy_(torch.tensor((high + low) / 2, dtype=torch.float32))
        self.radius.copy_(torch.tensor((high - low) / 2, dtype=torch.float32))

    def reach(self) -> Floats:
        center, radius = (each.numpy(force=True) for each in (self.center, self.radius))
        is_whole = radius == ((self._high - self._low) / 2).astype(np.float32)
        return np.where(is_whole, 1.0, (abs(center - self._zero) + radius) / self._extent)

    def sizes(self, actions: Floats) -> Floats:
        """Of flat actions as the env gets them: 0 for that nearest to 0, and 1 at the farther bound."""
        return abs(actions.clip(*self._limits) - self._zero) / self._extent  # type: ignore[no-any-return]

    def scaled(self, action: Tensor) -> Tensor:
        return (action.reshape(len(action), self.size) - self.center) / self.radius

    def action(self, scaled: Tensor) -> Tensor:
        return (self.center + self.radius * scaled).reshape(-1, *self.shape)


class BoxDistribution(Distribution):
    """Its outputs, log-probabilities and entropies are in the scaled units of `Bounds`."""

    def __init__(self, bounds: Bounds) -> None:
        super().__init__()
        self.bounds = bounds
        self.size = self.noise_size = bounds.size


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
