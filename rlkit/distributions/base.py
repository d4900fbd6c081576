"""The interface of an action distribution."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlkit.buffers import Array


class Distribution(nn.Module, ABC):
    """Turns a model's outputs [N, size] into N actions, in the env's own shape and units.

    The actions are one tensor, or a list of tensors if an action has several leaves. Sampling is pure torch
    with the noise as an input, so that acting can be captured and a seed gives the same actions in any mode.
    """

    size: int
    """The number of outputs that it needs from the model."""
    noise_size: int
    """The number of random values needed per action."""

    def noise(self, generator: np.random.Generator, rows: int) -> Array:
        """Draws noise [rows, noise_size] for `sample`. By default it is standard normal."""
        return generator.standard_normal((rows, self.noise_size))

    @abstractmethod
    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Any:
        """Returns N sampled actions for `outputs` [N, size]."""

    @abstractmethod
    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Any:
        """Returns the most likely actions, or the means."""

    @abstractmethod
    def score(self, outputs: Tensor, mask: Tensor | None, action: Any) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of `action` and the entropy, each [N]."""

    def probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the probabilities [N, values] of the discrete parts' values. Defining this is optional."""
        raise NotImplementedError(f"{type(self).__name__} has no method probabilities.")

    @property
    def has_probabilities(self) -> bool:
        """False for a subclass that changes `score` alone, as its inherited probabilities would be wrong."""
        owner = next(kind for kind in type(self).__mro__ if {"score", "probabilities"} & vars(kind).keys())
        return "probabilities" in vars(owner)
