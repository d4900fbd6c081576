"""What an agent asks of a distribution."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn


class Distribution(nn.Module, ABC):
    """Turns a model's `size` outputs a row into an action, in the env's own shape and units.

    N actions are one tensor, or a list of them where an action has several leaves. All of it is torch, and
    the randomness is an input, so that acting can be captured and a seed gives the same actions in any mode.
    """

    size: int
    noise_size: int
    """The number of random values that one action takes."""

    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        """[rows, noise_size] for `sample`: standard normal, unless a subclass needs another kind."""
        return generator.standard_normal((rows, self.noise_size))

    @abstractmethod
    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Any:
        """One action for each of the N rows of `outputs`."""

    @abstractmethod
    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Any:
        """The likeliest actions, or the means."""

    @abstractmethod
    def score(self, outputs: Tensor, mask: Tensor | None, action: Any) -> tuple[Tensor, Tensor]:
        """The log-probability of `action` and the entropy, each [N]."""
