"""The agent interface that samplers and policies use, and a snapshot that detects changes to an agent."""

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
from rlkit.buffers import Array, Field
from rlkit.capture import Captured

ActionTensors = Tensor | list[Tensor]
"""A batch of actions: one tensor, or the list of leaves for a Dict or Tuple space."""

_PLAIN = {bool, int, float, str, type(None), types.FunctionType, types.MethodType}
# Attributes that `structure_of` skips: bookkeeping, and values that are fixed at construction.
_SKIPPED = {
    *vars(nn.Module()),
    "arguments",
    "is_untrained",
    "values_are_rescaled",
    "_has_value_units",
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
    ) -> tuple[Field, Array, Array | None]:
        """Acts on the leaves of N raw observations. Without `noise` the actions are greedy.

        Returns the actions in buffer layout, the network outputs they were chosen from, and any hidden state.
        """


class Agent(nn.Module, ABC):
    spec: EnvSpec
    seed: int
    settings: Any
    """A dataclass with everything besides `spec` that is needed to rebuild the agent."""
    noise_size: int
    """The number of random values needed to sample one action."""
    state_size: int = 0
    """The size of the recurrent state, which is all zeros at the start of an episode."""
    is_captured: bool = False
    """Whether samplers act through a captured graph. The algorithm turns this on."""
    _anchor: Tensor
    useful_threads: int
    """The maximum number of torch threads that still speeds the agent up."""

    def __init__(self) -> None:
        super().__init__()
        self.acting = Captured("Acting")
        # This empty buffer moves with the weights, and is a much faster way to look up their device.
        self.register_buffer("_anchor", torch.zeros(0, dtype=torch.float32), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        """Returns the noise [rows, noise_size] for the next `rows` steps of the env in `column`."""

    @abstractmethod
    def actor(self, capture: bool = False, quiet: bool = False) -> ActFunction:
        """Returns a pure function that acts with the current weights. Get a new one after they change.

        With `capture`, its results are valid only until its next call. `quiet` hides notices about capture.
        """

    def next_state(self, hidden: Array, action: Field, reward: Array) -> Array:
        """Returns the recurrent state [N, state_size] after the envs have taken `action`."""
        return hidden

    def log_prob(self, outputs: Array, mask: Array | None, action: Field) -> Array:
        """Returns the log-probabilities [N] of an actor's actions. NaN for agents that never need them."""
        return np.full(len(outputs), np.nan, np.float32)


def structure_of(agent: Agent) -> list[object]:
    """Returns a snapshot of the layers, hooks, attributes and tensor shapes. Compare two with ==."""
    structure: list[object] = [agent.device]
    layers: list[nn.Module] = [agent]
    for layer in layers:
        attributes, (children, tensors, hooks) = vars(layer), private_apis.module_parts(layer)
        layers += children
        structure += layer, *hooks, *[(each.shape, each.dtype) for each in tensors]
        if layer is not agent and type(layer).__module__.startswith(("torch.", "rlkit.")):
            structure += [value for value in attributes.values() if type(value) in _PLAIN]
        else:
            structure += [_snapshot(value) for name, value in attributes.items() if name not in _SKIPPED]
    return structure


def _snapshot(value: object) -> object:
    """Returns a comparable copy or checksum of `value`, or None for an unsupported type."""
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return value
    if isinstance(value, dict):
        return [_snapshot(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if isinstance(value, Tensor):
        return _snapshot(value.detach().cpu().double().numpy())
    return zlib.crc32(value.tobytes()) if isinstance(value, np.ndarray) else None
