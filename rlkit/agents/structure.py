"""Noticing that an agent has changed in more than its weights, so that its copies can follow."""

import types
import zlib
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlkit.agents.base import Agent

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


def structure_of(agent: Agent) -> list[Any]:
    """Its layers with their hooks, attributes and tensors' shapes. Compare two with ==."""
    found: list[Any] = [agent.device]
    layers: list[Any] = [agent]
    for layer in layers:
        own = vars(layer)
        layers += [child for child in own["_modules"].values() if child is not None]
        found += layer, *own["_forward_hooks"], *own["_forward_pre_hooks"]
        for tensors in (own["_parameters"], own["_buffers"]):
            found += [(each.shape, each.dtype) for each in tensors.values() if each is not None]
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
