"""First weights, and the memory check that comes before them."""

import math
from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from rlkit.buffers import require_memory

HIDDEN_GAIN = math.sqrt(2)
# A float32 weight, its gradient and Adam's two moments. Making it orthogonal takes no more than that.
_BYTES_A_WEIGHT = 4 * 4

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def require_room_for(weights: Mapping[str, int]) -> None:
    """Refuse layers with these numbers of weights before the time goes into making them."""
    needs = {name: _BYTES_A_WEIGHT * count for name, count in weights.items()}
    require_memory("the model", needs, "Use smaller layers: {:.2%} of these weights would fit.".format)


def orthogonal(layer: Layer, gain: float = HIDDEN_GAIN) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
