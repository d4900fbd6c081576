"""The memory that learning takes: beside the weights, and in a gradient step."""

from collections.abc import Mapping

import torch
from torch import nn

from rlkit.agents import NetworkAgent
from rlkit.agents.probes import bytes_per_sample
from rlkit.buffers import require_memory
from rlkit.errors import NotEnoughMemoryError

# A gradient with more activations than this is taken in parts. The limit does not depend on what is free at
# the time, so that a seed gives the same sums on a busy machine.
_MAX_ON_A_CPU = 2**28
_MAX_OF_A_GPU = 0.25


def require_room_to_learn(agent: NetworkAgent, has_target: bool) -> None:
    """For a quick refusal. Each of these is checked again as it is taken."""
    needs = {"gradients and Adam's moments": 3 * _weight_bytes(agent), **_backward_needs(agent)}
    needs |= {"the target network": sum(p.nbytes for p in agent.parameters())} if has_target else {}
    advice = "Use smaller layers: {:.0%} of these weights would fit.".format
    require_memory("learning", needs, advice, device=agent.device)


def require_room_for_step(agent: NetworkAgent, rows: int, also: Mapping[str, int]) -> None:
    """For a gradient over `rows` rows at once."""
    needs = {
        f"the activations of {rows:,} rows": rows * bytes_per_sample(agent),
        **_backward_needs(agent),
        **also,
    }
    advice = "Use a smaller model, minibatch_size, n_step or horizon: {:.2%} of this would fit.".format
    require_memory("a gradient step", needs, advice, device=agent.device)


def microbatch_size(agent: NetworkAgent, wanted: int, least: int = 1) -> int:
    """How many of a minibatch's `wanted` rows to take the gradient of at a time."""
    device, most = agent.device, _MAX_ON_A_CPU
    if device.type == "cuda":
        most = int(_MAX_OF_A_GPU * torch.cuda.get_device_properties(device).total_memory)
    # Parts cost another copy of the gradient, so they gain nothing below its size.
    rows = max(least, min(wanted, max(most, _weight_bytes(agent)) // bytes_per_sample(agent)))
    while True:
        try:
            require_room_for_step(
                agent, rows, {"the sum of its parts": _weight_bytes(agent) * (rows < wanted)}
            )
            return rows
        except NotEnoughMemoryError:
            if rows <= least:
                raise
            rows = max(least, rows // 2)


def _weight_bytes(module: nn.Module, recurse: bool = True) -> int:
    return sum(p.nbytes for p in module.parameters(recurse) if p.requires_grad)


def _backward_needs(agent: NetworkAgent) -> dict[str, int]:
    """A layer's gradient is made whole before it is added in. An RNN also lays its weights out anew."""
    sizes = (
        _weight_bytes(each, False) * (4 if isinstance(each, nn.RNNBase) else 2) for each in agent.modules()
    )
    return {"the backward pass of the largest layer": max(sizes)}
