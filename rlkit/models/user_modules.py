"""Taking in a module of the user's, and switching its dropout and batch norm on for a gradient step."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

# On the layer itself, so that it is still known when the same module goes into a second agent.
_MARK = "_came_in_training_mode"
_RNN_DROPOUT = "_dropout_in_training"


def note_modes(module: nn.Module) -> None:
    """Call before putting `module` in eval mode. A layer that the user had put there stays there."""
    for layer in module.modules():
        if layer.training and _RNN_DROPOUT not in vars(layer):
            vars(layer)[_MARK] = True


def keep_rnns_learning(module: nn.Module) -> None:
    """Call after putting `module` in eval mode, in which cuDNN refuses an RNN's backward pass.

    The mode changes only an RNN's dropout, so training mode with a rate of 0 gives the same outputs.
    """
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase) and not _reads_its_mode(layer):
            vars(layer)[_RNN_DROPOUT] = layer.dropout or vars(layer).get(_RNN_DROPOUT, 0.0)
            layer.training, layer.dropout = True, 0.0


def _reads_its_mode(layer: nn.Module) -> bool:
    """Whether a user's subclass does, as for a dropout of its own."""
    own = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch.")]
    methods = [each for kind in own for each in vars(kind).values() if inspect.isfunction(each)]
    return any("training" in inspect.unwrap(method).__code__.co_names for method in methods)


def has_rnn_dropout(layers: Sequence[nn.Module]) -> bool:
    """cuDNN draws it from a state of its own, so torch's generator need not show it."""
    return any(vars(layer).get(_RNN_DROPOUT) and layer.num_layers != 1 for layer in layers)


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
