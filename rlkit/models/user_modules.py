"""Manages the modes of a user's module, so that dropout and batch norm train only in gradient steps."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

# These attributes are set on the layer itself, so that they survive when a second agent takes the module.
_CAME_IN_TRAINING = "_came_in_training_mode"
_RNN_DROPOUT = "_dropout_in_training"


def note_modes(module: nn.Module) -> None:
    """Marks the layers in training mode. Call before `module.eval()`. Unmarked layers stay in eval mode."""
    for layer in module.modules():
        if layer.training and _RNN_DROPOUT not in vars(layer):
            vars(layer)[_CAME_IN_TRAINING] = True


def keep_rnns_learning(module: nn.Module) -> None:
    """Puts RNNs back in training mode after `module.eval()`, because cuDNN has no backward pass in eval mode.

    The mode affects only an RNN's dropout, so training mode with a rate of 0 gives the same outputs.
    """
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase) and not _reads_its_mode(layer):
            vars(layer)[_RNN_DROPOUT] = layer.dropout or vars(layer).get(_RNN_DROPOUT, 0.0)
            layer.training, layer.dropout = True, 0.0


def _reads_its_mode(layer: nn.Module) -> bool:
    """Whether a user's subclass reads `self.training`, for example to apply its own dropout."""
    user_classes = [cls for cls in type(layer).__mro__ if not cls.__module__.startswith("torch.")]
    methods = [each for cls in user_classes for each in vars(cls).values() if inspect.isfunction(each)]
    return any("training" in inspect.unwrap(method).__code__.co_names for method in methods)


def has_rnn_dropout(layers: Sequence[nn.Module]) -> bool:
    """cuDNN draws RNN dropout from its own random state, so watching torch's generator may not detect it."""
    return any(vars(layer).get(_RNN_DROPOUT) and layer.num_layers != 1 for layer in layers)


def layers_that_train(module: nn.Module) -> list[nn.Module]:
    """Returns the layers that came in training mode, except in submodules whose weights are all frozen."""
    if {parameter.requires_grad for parameter in module.parameters()} == {False}:
        return []
    inner = [layer for child in module.children() for layer in layers_that_train(child)]
    return [module, *inner] if vars(module).get(_CAME_IN_TRAINING) else inner


@contextmanager
def training(layers: Sequence[nn.Module], seed: int, device: torch.device) -> Iterator[None]:
    """Puts `layers` in training mode for the block, with dropout seeded by `seed`."""
    paused = [layer for layer in layers if not layer.training]
    rnns = [layer for layer in layers if vars(layer).get(_RNN_DROPOUT) and not layer.dropout]
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        for layer in paused:
            layer.training = True
        for layer in rnns:
            vars(layer)["dropout"] = vars(layer)[_RNN_DROPOUT]
        yield
    finally:
        for layer in rnns:
            vars(layer)["dropout"] = 0.0
        for layer in paused:
            layer.training = False
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
