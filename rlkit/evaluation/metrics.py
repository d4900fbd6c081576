"""Figures from the last `info` of each episode, and statistics over episodes."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.buffers import Array
from rlkit.errors import warn

RESAMPLES = 10_000
SUCCESS_KEYS = "success", "is_success"


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """Its finite numbers and its truth values, as Python's own."""
    found = {}
    for key, value in info.items():
        if isinstance(value, np.generic | np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and math.isfinite(value):
            found[str(key)] = value
    return found


def values_of(key: str, infos: Iterable[Mapping[str, float]]) -> list[float]:
    """NaN where an episode lacks the key. A flag, which envs often set only when true, is then 0."""
    found = [info.get(key) for info in infos]
    present = [value for value in found if value is not None]
    is_flag = key in SUCCESS_KEYS or {type(value) for value in present} == {bool}
    missing = 0.0 if is_flag else math.nan
    return [missing if value is None else float(value) for value in found]


def warn_of_unseen(wanted: Iterable[str], seen: Collection[str]) -> None:
    others = f" These were seen: {sorted(seen)}" if seen else ""
    for key in wanted:
        if key not in seen:
            warn(f"No episode's last info has a number under {key!r}.{others}")


def mean(values: Sequence[float]) -> float:
    """Of those that are not NaN, or NaN if none is."""
    known = [value for value in values if not math.isnan(value)]
    return math.fsum(known) / len(known) if known else math.nan


def interquartile_mean(values: Sequence[float]) -> float:
    """The mean of the middle half, with a quarter of the count, rounded down, cut from each end."""
    cut = len(values) // 4
    return mean(sorted(values)[cut : len(values) - cut])


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% percentile interval of their mean. It is the same each time for the same values."""
    sample: Array = np.array(values)
    generator = np.random.default_rng(0)
    means = [sample[generator.integers(len(sample), size=len(sample))].mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, (0.025, 0.975))
    return float(low), float(high)
