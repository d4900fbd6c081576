"""Checks that learning fits in memory, and chooses a microbatch size that does."""

from collections.abc import Mapping

import torch
from torch import nn

from rlkit.agents import NetworkAgent
from rlkit.agents.probes import bytes_per_sample
from rlkit.buffers import require_memory
from rlkit.errors import NotEnoughMemoryError

# A minibatch is split into microbatches if its activations exceed these bytes on a CPU, or this fraction of a
# GPU's memory. Free memory plays no part, so that a seed gives the same sums on a busy machine.
_MAX_CPU_BYTES = 2**28
_MAX_GPU_FRACTION = 0.25


def require_room_to_learn(agent: NetworkAgent, has_target: bool) -> None:
    """Fails early if learning cannot fit. Each need is checked again when it is allocated."""
    needs = {"gradients and Adam's moments": 3 * _weight_bytes(agent), **_backward_needs(agent)}
    needs |= {"the target network": sum(p.nbytes for p in agent.parameters())} if has_target else {}
    advice = "Use smaller layers: {:.0%} of these weights would fit.".format
    require_memory("learning", needs, advice, device=agent.device)


def require_room_for_step(agent: NetworkAgent, n_samples: int, extra_needs: Mapping[str, int]) -> None:
    """Raises `NotEnoughMemoryError` unless a backward pass over `n_samples` samples fits."""
    needs = {
        f"the activations of {n_samples:,} rows": n_samples * bytes_per_sample(agent),
        **_backward_needs(agent),
        **extra_needs,
    }
    advice = "Use a smaller model, minibatch_size, n_step or horizon: {:.2%} of this would fit.".format
    require_memory("a gradient step", needs, advice, device=agent.device)


def microbatch_size(agent: NetworkAgent, minibatch_size: int, min_size: int = 1) -> int:
    """Returns how many of a minibatch's samples to pass through the network at a time."""
    device, max_bytes = agent.device, _MAX_CPU_BYTES
    if device.type == "cuda":
        max_bytes = int(_MAX_GPU_FRACTION * torch.cuda.get_device_properties(device).total_memory)
    # Accumulating costs another copy of the gradient, so splitting smaller activations saves nothing.
    size = max(min_size, min(minibatch_size, max(max_bytes, _weight_bytes(agent)) // bytes_per_sample(agent)))
    while True:
        try:
            require_room_for_step(
                agent, size, {"the sum of its parts": _weight_bytes(agent) * (size < minibatch_size)}
            )
            return size
        except NotEnoughMemoryError:
            if size <= min_size:
                raise
            size = max(min_size, size // 2)


def _weight_bytes(module: nn.Module, recurse: bool = True) -> int:
    return sum(p.nbytes for p in module.parameters(recurse) if p.requires_grad)


def _backward_needs(agent: NetworkAgent) -> dict[str, int]:
    """A layer's whole gradient is computed before it is accumulated. An RNN also copies its weights."""
    sizes = (
        _weight_bytes(each, False) * (4 if isinstance(each, nn.RNNBase) else 2) for each in agent.modules()
    )
    return {"the backward pass of the largest layer": max(sizes)}
