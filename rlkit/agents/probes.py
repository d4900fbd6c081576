"""Measures a network's memory use and training-mode effects, by running it on blank observations."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.adapters import spaces
from rlkit.agents.network_agent import NetworkAgent
from rlkit.buffers import Array, to_device
from rlkit.models import Past
from rlkit.models.user_modules import has_rnn_dropout
from rlkit.system.resources import torch_threads

# In the backward pass, the widest layer holds an incoming, an outgoing and an intermediate gradient.
_COPIES_OF_THE_WIDEST = 3
_BYTES_PER_STATE_VALUE = 64


class TrainingEffects(NamedTuple):
    """What training mode changes."""

    is_random: bool
    keeps_statistics: bool


def bytes_per_sample(agent: NetworkAgent) -> int:
    """Estimates the peak memory per sample of a forward and backward pass."""
    # The difference leaves out memory that does not grow with the batch size, such as the weights.
    sizes = [
        abs(more - fewer) for fewer, more in zip(_held_bytes(agent, 2), _held_bytes(agent, 3), strict=False)
    ]
    # An RNN keeps far more for a padded sequence than for the single step that is measured here.
    return _BYTES_PER_STATE_VALUE * agent.state_size + max(1, sum(sizes) + _COPIES_OF_THE_WIDEST * max(sizes))


@torch_threads(1)
def _held_bytes(agent: NetworkAgent, batch_size: int) -> list[int]:
    """Returns the sizes of the inputs, the outputs, and the tensors that autograd saves for backward."""
    held: dict[int, torch.UntypedStorage] = {}

    def hold(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    observation, mask, past = _blank_inputs(agent, batch_size)
    with (
        torch.enable_grad(),
        torch.random.fork_rng([]),
        torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor),
    ):
        for tensor in (*observation, *agent.learning_outputs(observation, mask, past)):
            hold(tensor)
    return [storage.nbytes() for storage in held.values()]


@torch.no_grad()
@torch_threads(1)
def training_effects(agent: NetworkAgent) -> TrainingEffects:
    if not agent.has_users_layers:
        return TrainingEffects(False, False)
    inputs, before = _blank_inputs(agent, 3), [buffer.clone() for buffer in agent.buffers()]

    def uses_rng() -> bool:
        state = _random_state(agent.device)
        agent.learning_outputs(*inputs)
        return not torch.equal(state, _random_state(agent.device))

    with torch.random.fork_rng([]):
        always_random = uses_rng()  # noise that is also drawn in eval mode is part of the policy
    with agent.training_layers(seed=0):
        is_random = uses_rng() and not always_random
    is_random |= has_rnn_dropout(agent.layers_that_train())
    buffers = list(zip(agent.buffers(), before, strict=True))
    keeps_statistics = not all(torch.equal(buffer, old) for buffer, old in buffers)
    for buffer, old in buffers:
        buffer.copy_(old)
    return TrainingEffects(is_random, keeps_statistics)


def _random_state(device: torch.device) -> Tensor:
    state: Tensor = (
        torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)
    )
    return state


def blank_observation(space: spaces.Space, batch_size: int) -> list[Array]:
    """Returns leaves that hold zeros, or the first value of a discrete space."""
    observation = []
    for leaf in spaces.leaf_spaces(space):
        first = choices[1] if (choices := spaces.choices(leaf)) else 0
        observation.append(np.full((batch_size, *(leaf.shape or ())), first, leaf.dtype))
    return observation


def _blank_inputs(agent: NetworkAgent, batch_size: int) -> tuple[list[Tensor], Tensor | None, Past | None]:
    spec = agent.spec
    observation = [
        to_device(leaf, agent.device) for leaf in blank_observation(spec.observation_space, batch_size)
    ]
    mask = to_device(np.ones((batch_size, spec.mask_size), bool), agent.device) if spec.mask_source else None
    state = np.zeros((batch_size, agent.state_size), np.float32) if agent.state_size else None
    return observation, mask, agent.past_of(state)
