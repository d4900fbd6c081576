"""What samplers and policies ask of an agent."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from rlkit.adapters import EnvSpec
from rlkit.buffers import Array
from rlkit.capture import Captured


class Actor(Protocol):
    def __call__(
        self,
        observation: Sequence[Array],
        mask: Array | None,
        noise: Array | None,
        state: Array | None = None,
    ) -> tuple[Any, Array, Array | None]:
        """From the leaves of N raw observations, their masks, their noise (none for greedy) and any state:
        the actions as a buffer holds them, the outputs that they were drawn from, and the hidden state."""


class Agent(nn.Module, ABC):
    spec: EnvSpec
    seed: int
    settings: Any
    """A dataclass of all that is needed, beside `spec`, to build the agent again."""
    noise_size: int
    """The number of random values that one action takes."""
    state_size: int = 0
    """The number of values that it remembers of an episode. They are zeros at the episode's start."""
    is_captured: bool = False
    """Whether samplers act through a graph. The algo turns it on."""
    useful_threads: int
    """The most torch threads that still make it faster."""

    def __init__(self) -> None:
        super().__init__()
        self.acting = Captured("Acting")
        # It moves with the weights, and is found far sooner than any of them.
        self.register_buffer("_anchor", torch.zeros(0, dtype=torch.float32), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._buffers["_anchor"].device  # type: ignore[union-attr]

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        """[rows, noise_size] for the next steps of the env in this column."""

    @abstractmethod
    def actor(self, capture: bool = False, quiet: bool = False) -> Actor:
        """A pure function that acts with the present weights. Get a new one after they change.

        With `capture` its results last only until its next call, and `quiet` hides any notice of that.
        """

    def next_state(self, hidden: Array, action: Any, reward: Array) -> Array:
        """[N, state_size], once the steps that an actor chose have been taken."""
        return hidden

    def log_prob(self, outputs: Array, mask: Array | None, action: Any) -> Array:
        """[N], of what an actor gave. NaN for an agent that no algo asks this of."""
        return np.full(len(outputs), np.nan, np.float32)
