"""What an agent asks of a distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

Backward = Callable[[NDArray[Any], float], NDArray[Any]]
"""From a loss's gradient at the log-probabilities [N] and at each entropy, its gradient at the outputs."""


class Distribution(nn.Module, ABC):
    """Turns a model's `size` outputs a row into an action, in the env's own shape and units."""

    size: int

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        """[rows, size] of the randomness that `sample` needs, so that it can be drawn ahead."""

    @abstractmethod
    def sample(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, noise: NDArray[Any] | None
    ) -> NDArray[Any]:
        """One action for each of the N rows of `outputs`. Without noise, the likeliest one."""

    @abstractmethod
    def likeliest(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """`sample` without noise, in torch, for export."""

    @abstractmethod
    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `action` and the entropy, each [N]."""

    @abstractmethod
    def score_in_numpy(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, action: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], Backward]:
        """`score` for arrays, with a backward pass that also fills this module's own gradients."""
