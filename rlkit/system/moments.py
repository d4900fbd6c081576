"""Means and variances that can be worked out in parts, such as one for each rank."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Moments(NamedTuple):
    n: int
    mean: Any
    variance: Any

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "Moments":
        """Along the first axis, in float64."""
        rows = rows.astype(np.float64)
        return cls(len(rows), rows.mean(0), rows.var(0))

    @classmethod
    def joined(cls, parts: Iterable["Moments"]) -> "Moments":
        parts = list(parts)
        n = sum(part.n for part in parts)
        mean = sum(part.n * part.mean for part in parts) / n
        return cls(n, mean, sum(part.n * (part.variance + (part.mean - mean) ** 2) for part in parts) / n)
