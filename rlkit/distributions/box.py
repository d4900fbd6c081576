"""What the distributions over a Box share: its bounds."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rlkit.distributions.base import Distribution
from rlkit.errors import UsageError

# Envs write "no bound" as 1e10, or as the largest float, about as often as they write infinity.
_LARGEST_REAL_BOUND = 1e9
# The nearest that float32 gets to a bound, with room for the rounding of scaling there and back.
EDGE = 1 - 1e-6

Floats = NDArray[np.float64]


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
