"""Which values a checkpoint can hold. It contains no pickle, so it holds only data."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

KINDS = "numbers, text, arrays and tensors, in dicts, lists and tuples"


def is_plain_data(value: object) -> bool:
    """Returns whether a checkpoint restores `value` unchanged."""
    if type(value) is dict:
        return all(map(is_plain_data, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (str, bool, int, float)


def is_storable(value: object) -> bool:
    """Also accepts tensors, which are restored on the CPU, and subclasses of dict, list and tuple."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_storable, value.items() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor) or is_plain_data(value)
