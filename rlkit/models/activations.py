"""The activations that hidden layers can have, by name."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rlkit.errors import UsageError


class _Forms(NamedTuple):
    module: type[nn.Module]
    function: Callable[[Tensor], Tensor]


# The first two work in place, because nothing else needs a layer's output.
ACTIVATIONS = {
    "tanh": _Forms(nn.Tanh, torch.tanh_),
    "relu": _Forms(nn.ReLU, torch.relu_),
    "elu": _Forms(nn.ELU, nn.functional.elu),
    "gelu": _Forms(nn.GELU, nn.functional.gelu),
    "silu": _Forms(nn.SiLU, nn.functional.silu),
    "leaky_relu": _Forms(nn.LeakyReLU, nn.functional.leaky_relu),
    "selu": _Forms(nn.SELU, nn.functional.selu),
    "mish": _Forms(nn.Mish, nn.functional.mish),
    "softplus": _Forms(nn.Softplus, nn.functional.softplus),
    "sigmoid": _Forms(nn.Sigmoid, torch.sigmoid),
}


def _as_name(setting: str, value: object) -> str:
    for name, forms in ACTIVATIONS.items():
        if value is forms.module or (isinstance(value, str) and value == name):
            return name
    raise UsageError(
        f"{setting} must be one of {', '.join(ACTIVATIONS)}, or its torch class, such as nn.GELU without "
        f"brackets, not {value!r}. For any other, pass a module of your own."
    )


Activation = Annotated[
    Literal["tanh", "relu", "elu", "gelu", "silu", "leaky_relu", "selu", "mish", "softplus", "sigmoid"],
    _as_name,
]
