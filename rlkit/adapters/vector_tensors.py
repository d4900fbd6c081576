"""A vector env in torch, for code that works in numpy. It is one if its observations are tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.adapters.conversion import from_tensor
from rlkit.buffers import to_device


def device_of(observation: Any) -> torch.device | None:
    """That of its first tensor, or None if it has none."""
    if isinstance(observation, Tensor):
        return observation.device
    parts = observation.values() if isinstance(observation, Mapping) else observation
    is_nested = isinstance(observation, Mapping | tuple)
    return next(filter(None, map(device_of, parts)), None) if is_nested else None


def as_tensors(actions: Any, device: torch.device) -> Any:
    """Arrays, in any dicts and tuples."""
    return _mapped(lambda array: to_device(array, device), actions, np.ndarray)


def as_arrays(value: Any) -> Any:
    """Tensors, in any dicts and tuples. They are copied, since a simulator writes over its own."""
    return _mapped(lambda tensor: from_tensor(tensor.to("cpu", copy=True)), value, Tensor)


def _mapped(function: Any, value: Any, kind: type) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _mapped(function, part, kind) for key, part in value.items()}
    return tuple(_mapped(function, part, kind) for part in value) if type(value) is tuple else value
