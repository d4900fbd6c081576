"""Taking in an encoder or a model of the user's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.adapters import EnvSpec
from rlkit.errors import UsageError
from rlkit.models import train_mode

OwnModule = nn.Module | Callable[[EnvSpec], nn.Module]


def built(module: OwnModule, spec: EnvSpec, role: str | None) -> nn.Module:
    """`role` is the keyword by which it was given."""
    made = module(spec) if callable(module) and not isinstance(module, nn.Module) else module
    if not isinstance(made, nn.Module):
        raise UsageError(f"{role} must be an nn.Module, or a function of the spec for one, not {made!r}")
    if not all(isinstance(value, Tensor) for value in made.state_dict().values()):
        raise UsageError(f"The {role}'s state_dict must hold only tensors, or it cannot be saved.")
    train_mode.note_modes(made)
    return in_float32(made)


def in_float32(module: nn.Module) -> nn.Module:
    """Layers that were made while float64 was torch's default dtype."""
    return module.float() if any(p.dtype == torch.float64 for p in module.parameters()) else module


def shapes_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [shapes_of(part) for part in value]
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
