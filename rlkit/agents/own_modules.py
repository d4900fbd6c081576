"""Building and checking the encoder or model that a user passes to an agent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlkit.adapters import EnvSpec
from rlkit.errors import UsageError
from rlkit.models import user_modules
from rlkit.models.inputs import IndexInput, Input, SetInput

OwnModule = nn.Module | Callable[[EnvSpec], nn.Module]


def built(module: OwnModule, spec: EnvSpec, role: str | None) -> nn.Module:
    """Builds the user's module if needed, and checks it. `role` is the keyword that it was passed as."""
    try:
        instance = module(spec) if callable(module) and not isinstance(module, nn.Module) else module
    except AttributeError as error:
        if error.obj is not spec:
            raise
        raise UsageError(
            f"The {role} is built from the env's spec, which has no {error.name!r}. The spaces are "
            "spec.observation_space and spec.action_space."
        ) from error
    if not isinstance(instance, nn.Module):
        raise UsageError(f"{role} must be an nn.Module, or a function of the spec for one, not {instance!r}")
    if not all(isinstance(value, Tensor) for value in instance.state_dict().values()):
        raise UsageError(f"The {role}'s state_dict must hold only tensors, or it cannot be saved.")
    user_modules.note_modes(instance)
    return in_float32(instance)


def in_float32(module: nn.Module) -> nn.Module:
    """Converts a module that was made while float64 was torch's default dtype."""
    return module.float() if any(p.dtype == torch.float64 for p in module.parameters()) else module


def shapes_of(value: object) -> object:
    if isinstance(value, list | tuple):
        return [shapes_of(part) for part in value]
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__


class ModuleProbe(NamedTuple):
    """Runs a user's module on three blank observations. `nest` arranges their leaves as it takes them."""

    module: nn.Module
    inputs: Sequence[Input]
    nest: Callable[[Sequence[torch.Tensor]], object]

    @torch.no_grad()
    def shapes(self, more_items: int = 0) -> object:
        """Returns the shapes of its outputs, with `more_items` rows beyond each set's cap."""

        def blank(leaf: Input) -> torch.Tensor:
            shape = (leaf.shape[0] + more_items, leaf.shape[1]) if isinstance(leaf, SetInput) else leaf.shape
            return torch.zeros(
                (3, *shape), dtype=torch.int64 if isinstance(leaf, IndexInput) else torch.float32
            )

        return shapes_of(self.module.cpu().eval()(self.nest([blank(leaf) for leaf in self.inputs])))

    def takes_any_cap(self) -> bool:
        if not any(isinstance(leaf, SetInput) for leaf in self.inputs):
            return False
        try:
            return self.shapes(more_items=1) == self.shapes()
        except Exception:  # whatever it raises at a size that it was not made for
            return False

    def encoder_width(self) -> int:
        match self.shapes():
            case [3, int(width)]:
                return width
            case shapes:
                raise UsageError(f"For 3 observations the encoder must give [3, F], but gave {shapes}.")
