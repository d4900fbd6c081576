"""The steps that the kernel can run. They have their own module so that planning does not load LLVM."""

from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import torch

Integer = TypeVar("Integer")
"""`int` while a step is planned, and `machine_code.Value` in the code that reads the step."""
_UNUSED: Any = 0


class Kind(IntEnum):
    """What a step writes to c. Here z = a @ b + bias, and y is an activation's output."""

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
    """a where the boolean mask y is true, and elsewhere the float that `bias` points to"""


class Step(NamedTuple, Generic[Integer]):
    """One matrix operation. a is [m, k], b is [k, n], and c, bias and y are [m, n].

    Each matrix is an address. The `_row` and `_column` fields are its strides in bytes.
    """

    kind: Integer
    m: Integer
    k: Integer
    n: Integer
    a: Integer
    a_row: Integer
    a_column: Integer
    c: Integer
    c_row: Integer
    b: Integer = _UNUSED
    b_row: Integer = _UNUSED
    bias: Integer = _UNUSED
    """0 if there is no bias."""
    bias_row: Integer = _UNUSED
    y: Integer = _UNUSED
    y_row: Integer = _UNUSED


def host_lanes() -> int:
    """The number of floats per SIMD vector, or 0 on a CPU that the kernel does not support, such as Arm."""
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0)
