"""Action distributions. They sample from noise that is passed in, and score actions, both in torch."""

from rlkit.distributions.base import Distribution
from rlkit.distributions.box import Beta, Gaussian, SquashedGaussian
from rlkit.distributions.categorical import Categorical
from rlkit.distributions.mixed import Mixed

__all__ = ["Beta", "Categorical", "Distribution", "Gaussian", "Mixed", "SquashedGaussian"]
