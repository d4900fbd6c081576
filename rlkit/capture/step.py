"""The steps that the kernel can run. They are apart from it so that planning a graph does not load LLVM."""

from enum import IntEnum
from typing import Any, NamedTuple

import torch


class Kind(IntEnum):
    """What a step leaves in c, where z = a @ b + bias, and y is an activation's output."""

    PLAIN = 0
    TANH = 1
    RELU = 2
    TANH_GRADIENT = 3
    """z (1 - y^2)"""
    RELU_GRADIENT = 4
    """z (y > 0)"""
    TRANSPOSE = 5
    """a, transposed"""
    MASK = 6
    """a where the bools y are true, and elsewhere the float that `bias` points to"""


class Step(NamedTuple):
    """Addresses and strides in bytes. a is [m, k], b is [k, n], and c, bias and y are [m, n]."""

    kind: Any
    m: Any
    k: Any
    n: Any
    a: Any
    a_row: Any
    a_column: Any
    c: Any
    c_row: Any
    b: Any = 0
    b_row: Any = 0
    bias: Any = 0
    """0 for none."""
    bias_row: Any = 0
    y: Any = 0
    y_row: Any = 0


def host_lanes() -> int:
    """The floats in one of this CPU's vectors, or 0 if the kernel does not support it, as on Arm."""
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0)
