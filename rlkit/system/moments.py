"""Means and variances that can be worked out in parts, such as one for each rank."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from rlkit.system.arrays import Values, widened


class Moments(NamedTuple):
    n: Any
    mean: Any
    variance: Any

    @classmethod
    def of(cls, rows: Values) -> "Moments":
        """Along the first axis, in float64."""
        mean = (rows := widened(rows)).sum(0) / len(rows)
        rows = rows - mean
        return cls(len(rows), mean, (rows * rows).sum(0) / len(rows))

    @classmethod
    def joined(cls, parts: Iterable["Moments"]) -> "Moments":
        if len(parts := list(parts)) == 1:
            return parts[0]
        n = sum(part.n for part in parts)
        mean = sum(part.n * part.mean for part in parts) / n
        return cls(n, mean, sum(part.n * (part.variance + (part.mean - mean) ** 2) for part in parts) / n)
