"""Gaussian, squashed Gaussian and Beta distributions over a Box, and the `Bounds` that scale actions."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rlkit.distributions.base import Distribution
from rlkit.errors import UsageError

Floats = NDArray[np.float64]

# Envs write "no bound" as 1e10, or as the largest float, about as often as they write infinity.
_LARGEST_REAL_BOUND = 1e9
# Scaled actions are clamped to this, just inside the bounds, with room for float32 rounding in the scaling.
_ACTION_LIMIT = 1 - 1e-6
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Beta samples Gamma variates by rejection. The number of tries is fixed, because noise is drawn before the
# shapes are known. At least 95% of tries are accepted, so one sample in three million keeps a rejected try.
_GAMMA_TRIES = 5


class Bounds(torch.nn.Module):
    """Converts between a Box's own units and flat, scaled units in which its bounds are -1 and 1.

    This lets one set of defaults suit any Box. A dimension that lacks either bound keeps the env's scale.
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
        """Whether the policy's actions always stay within the bounds."""
        self._limits, self._zero = (low, high), np.clip(0, low, high)
        self._low, self._high = (
            np.where(bounded, low, self._zero - 1),
            np.where(bounded, high, self._zero + 1),
        )
        self._extent = np.maximum(self._high - self._zero, self._zero - self._low)
        self.register_buffer("center", torch.tensor((self._high + self._low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((self._high - self._low) / 2, dtype=torch.float32))

    def narrow_to(self, reach: Floats) -> None:
        """Narrows the range that -1 and 1 map to.

        `reach` is a fraction of the distance from the action nearest to 0 to the farther bound.
        """
        low = np.maximum(self._low, self._zero - reach * self._extent)
        high = np.minimum(self._high, self._zero + reach * self._extent)
        self.center.copy_(torch.tensor((high + low) / 2, dtype=torch.float32))
        self.radius.copy_(torch.tensor((high - low) / 2, dtype=torch.float32))

    def reach(self) -> Floats:
        center, radius = (each.numpy(force=True) for each in (self.center, self.radius))
        is_whole = radius == ((self._high - self._low) / 2).astype(np.float32)
        return np.where(is_whole, 1.0, (abs(center - self._zero) + radius) / self._extent)

    def sizes(self, actions: Floats) -> Floats:
        """Returns the sizes of flat actions after clipping: 0 nearest to 0, and 1 at the farther bound."""
        return abs(actions.clip(*self._limits) - self._zero) / self._extent  # type: ignore[no-any-return]

    def scaled(self, action: Tensor) -> Tensor:
        return (action.reshape(len(action), self.size) - self.center) / self.radius

    def action(self, scaled: Tensor) -> Tensor:
        return (self.center + self.radius * scaled).reshape(-1, *self.shape)


class BoxDistribution(Distribution):
    """A distribution whose inputs, log-probabilities and entropies are in the scaled units of `Bounds`."""

    def __init__(self, bounds: Bounds) -> None:
        super().__init__()
        self.bounds = bounds
        self.size = self.noise_size = bounds.size


class Gaussian(BoxDistribution):
    """The model outputs the mean. The log standard deviation is a separate, state-independent parameter."""

    def __init__(self, low: ArrayLike, high: ArrayLike, log_std: float = 0.0) -> None:
        super().__init__(Bounds(low, high))
        self.log_std = nn.Parameter(torch.full((self.size,), log_std))

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        return self.bounds.action(outputs + self.log_std.exp() * noise)

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self.bounds.action(outputs)

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        return _score_gaussian(self.bounds.scaled(action), outputs.float(), self.log_std)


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
        mean, raw = outputs.float(), self.bounds.scaled(action).clamp(-_ACTION_LIMIT, _ACTION_LIMIT).atanh()
        log_prob, entropy = _score_gaussian(raw, mean, self.log_std)
        at_nodes = log_tanh_slope(mean[..., None] + self.log_std.exp()[:, None] * self.nodes)
        return log_prob - log_tanh_slope(raw).sum(1), entropy + (at_nodes * self.node_weights).sum((1, 2))


def log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that stays finite far from 0."""
    return 2 * (math.log(2) - x - nn.functional.softplus(-2 * x))


def _score_gaussian(x: Tensor, mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    log_normalizer = log_std.sum() + len(log_std) * HALF_LOG_2PI
    log_prob = -0.5 * ((x - mean) / log_std.exp()).square().sum(1) - log_normalizer
    return log_prob, (log_normalizer + 0.5 * len(log_std)).expand_as(log_prob)


class Beta(BoxDistribution):
    """The model outputs all alphas and then all betas. Each goes through 1 + softplus, to give a single peak.

    The greedy action is the mean.
    """

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(Bounds(low, high, needed_by="A Beta distribution"))
        self.size = 2 * self.bounds.size
        self.noise_size = self.size * 3 * _GAMMA_TRIES

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        gamma_alpha, gamma_beta = _gamma(torch.cat(_alpha_and_beta(outputs), 1), noise).chunk(2, 1)
        return self.bounds.action((gamma_alpha - gamma_beta) / (gamma_alpha + gamma_beta))

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        alpha, beta = _alpha_and_beta(outputs)
        return self.bounds.action((alpha - beta) / (alpha + beta))

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        alpha, beta = _alpha_and_beta(outputs)
        x = self.bounds.scaled(action).clamp(-_ACTION_LIMIT, _ACTION_LIMIT)
        total = alpha + beta
        # log(2) accounts for the width of the interval from -1 to 1.
        log_normalizer = alpha.lgamma() + beta.lgamma() - total.lgamma() + math.log(2)
        log_prob = (alpha - 1) * torch.log((1 + x) / 2) + (beta - 1) * torch.log((1 - x) / 2) - log_normalizer
        entropy = log_normalizer + (total - 2) * total.digamma()
        entropy = entropy - (alpha - 1) * alpha.digamma() - (beta - 1) * beta.digamma()
        return log_prob.sum(1), entropy.sum(1)


def _alpha_and_beta(outputs: Tensor) -> tuple[Tensor, ...]:
    return (1 + nn.functional.softplus(outputs.float())).chunk(2, 1)


def _gamma(shapes: Tensor, noise: Tensor) -> Tensor:
    """Gamma variates for shapes of at least 1 (Marsaglia and Tsang, 2000), from normal noise."""
    normal, *pair = noise.reshape(*shapes.shape, 3, _GAMMA_TRIES).unbind(2)
    log_uniform = -(pair[0].square() + pair[1].square()) / 2
    d = shapes[..., None] - 1 / 3
    cube = ((1 + normal / (9 * d).sqrt()) ** 3).clamp(min=1e-30)
    accepted = log_uniform < normal.square() / 2 + d * (1 - cube + cube.log())
    return (d * cube).gather(2, accepted.float().argmax(2, keepdim=True))[..., 0]
