"""What the distributions over a Box share: its bounds."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlkit.distributions.base import Distribution
from rlkit.errors import UsageError

# Envs write "no bound" as 1e10, or as the largest float, about as often as they write infinity.
_LARGEST_REAL_BOUND = 1e9
# The nearest that float32 gets to a bound, with room for the rounding of scaling there and back.
EDGE = 1 - 1e-6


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
        nearest_to_zero = np.clip(0, low, high)
        low, high = np.where(bounded, low, nearest_to_zero - 1), np.where(bounded, high, nearest_to_zero + 1)
        self.register_buffer("center", torch.tensor((high + low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((high - low) / 2, dtype=torch.float32))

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
