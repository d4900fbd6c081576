"""Action distributions: sampled in numpy from given noise, scored in torch."""

from rlkit.distributions.base import Distribution
from rlkit.distributions.categorical import Categorical
from rlkit.distributions.gaussian import Gaussian

__all__ = ["Categorical", "Distribution", "Gaussian"]
