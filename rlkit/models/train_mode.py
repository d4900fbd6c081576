"""Which of a user's layers go into training mode for a gradient step, as dropout and batch norm need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

# On the layer itself, so that it is still known when the same module goes into a second agent.
_MARK = "_came_in_training_mode"


def note_modes(module: nn.Module) -> None:
    """Call before putting `module` in eval mode. A layer that the user had put there stays there."""
    for layer in module.modules():
        if layer.training:
            vars(layer)[_MARK] = True


def layers_that_train(module: nn.Module) -> list[nn.Module]:
    """Those that came in training mode, outside any part whose weights are all frozen."""
    if {parameter.requires_grad for parameter in module.parameters()} == {False}:
        return []
    inner = [layer for child in module.children() for layer in layers_that_train(child)]
    return [module, *inner] if vars(module).get(_MARK) else inner


@contextmanager
def training(layers: Sequence[nn.Module], seed: int, device: torch.device) -> Iterator[None]:
    """In the block these layers are in training mode, and dropout draws from `seed`."""
    paused = [layer for layer in layers if not layer.training]
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        for layer in paused:
            layer.training = True
        yield
    finally:
        for layer in paused:
            layer.training = False
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
