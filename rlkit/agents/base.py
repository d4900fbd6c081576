"""What samplers and policies ask of an agent, and how they notice that its structure has changed."""

import types
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import private_apis
from rlkit.adapters import EnvSpec
from rlkit.buffers import Array
from rlkit.capture import Captured

_PLAIN = {bool, int, float, str, type(None), types.FunctionType, types.MethodType}
# torch's own bookkeeping, and what is fixed as the agent is made.
_PASSED_OVER = {
    *vars(nn.Module()),
    "arguments",
    "is_untrained",
    "_nesting",
    "_policy_leaves",
    "_critic_leaves",
}


class ActFunction(Protocol):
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
    _anchor: Tensor
    useful_threads: int
    """The most torch threads that still make it faster."""

    def __init__(self) -> None:
        super().__init__()
        self.acting = Captured("Acting")
        # It moves with the weights, and is found far sooner than any of them.
        self.register_buffer("_anchor", torch.zeros(0, dtype=torch.float32), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        """[rows, noise_size] for the next steps of the env in this column."""

    @abstractmethod
    def actor(self, capture: bool = False, quiet: bool = False) -> ActFunction:
        """A pure function that acts with the present weights. Get a new one after they change.

        With `capture` its results last only until its next call, and `quiet` hides any notice of that.
        """

    def next_state(self, hidden: Array, action: Any, reward: Array) -> Array:
        """[N, state_size], once the steps that an actor chose have been taken."""
        return hidden

    def log_prob(self, outputs: Array, mask: Array | None, action: Any) -> Array:
        """[N], of what an actor gave. NaN for an agent that no algo asks this of."""
        return np.full(len(outputs), np.nan, np.float32)


def structure_of(agent: Agent) -> list[Any]:
    """Its layers with their hooks, attributes and tensors' shapes. Compare two with ==."""
    found: list[Any] = [agent.device]
    layers: list[Any] = [agent]
    for layer in layers:
        own, (children, tensors, hooks) = vars(layer), private_apis.module_parts(layer)
        layers += children
        found += layer, *hooks, *[(each.shape, each.dtype) for each in tensors]
        if layer is not agent and type(layer).__module__.startswith(("torch.", "rlkit.")):
            found += [value for value in own.values() if type(value) in _PLAIN]
        else:
            found += [_snapshot(value) for name, value in own.items() if name not in _PASSED_OVER]
    return found


def _snapshot(value: Any) -> Any:
    """None for an object of any other kind."""
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return value
    if isinstance(value, dict):
        return [_snapshot(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if isinstance(value, Tensor):
        return _snapshot(value.detach().cpu().double().numpy())
    return zlib.crc32(value.tobytes()) if isinstance(value, np.ndarray) else None
