"""What samplers and policies ask of an agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rlkit.adapters import EnvSpec
from rlkit.buffers import Array

Actor = Callable[[Sequence[Array], Array | None, Array | None], tuple[Array, Array]]
"""From the leaves of N raw observations, their masks and their noise (none for greedy): the actions, and
the model's outputs that they were drawn from."""


class Agent(nn.Module, ABC):
    spec: EnvSpec
    seed: int
    settings: Any
    """A dataclass of all that is needed, beside `spec`, to build the agent again."""
    noise_size: int
    """The number of random values that one action takes."""
    useful_threads: int
    """The most torch threads that still make it faster."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int) -> Array:
        """[rows, noise_size] for one env's next steps."""

    @abstractmethod
    def actor(self) -> Actor:
        """A pure function that acts with the present weights. Get a new one after they change."""

    @abstractmethod
    def log_prob(self, outputs: Array, mask: Array | None, action: Array) -> Array:
        """[N], of what an actor gave."""
