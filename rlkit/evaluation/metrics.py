"""Metrics from the last `info` of each episode, and statistics over episodes."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real

import numpy as np

from rlkit.adapters.spaces import Info
from rlkit.buffers import Array
from rlkit.errors import warn

RESAMPLES = 10_000
SUCCESS_KEYS = "success", "is_success"
# Names of rlkit's own metrics. Prefixed forms match too, so that no two keys get the same label.
_RESERVED = re.compile(r"(info_)*(return|length|q|eval_.*)")


def label(key: str) -> str:
    """An info key's name in logs and results: the key itself, or `info_KEY` if that name is reserved."""
    return f"info_{key}" if _RESERVED.fullmatch(key) else key


def numbers_in(info: Info) -> dict[str, float]:
    """Returns the finite numbers and bools in `info`, as Python scalars."""
    numbers = {}
    for key, value in info.items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:  # an array or a tensor
            value = value.item()
        if isinstance(value, Real) and math.isfinite(value):
            numbers[str(key)] = value if isinstance(value, int) else float(value)
    return numbers


def values_of(key: str, infos: Iterable[Mapping[str, float]]) -> list[float]:
    """Each episode's value of `key`, or NaN if missing. A missing flag is 0: envs often omit false ones."""
    values = [info.get(key) for info in infos]
    present = [value for value in values if value is not None]
    is_flag = key in SUCCESS_KEYS or {type(value) for value in present} == {bool}
    missing = 0.0 if is_flag else math.nan
    return [missing if value is None else float(value) for value in values]


def warn_of_unseen(wanted: Iterable[str], seen: Collection[str]) -> None:
    others = f" These were seen: {sorted(seen)}" if seen else ""
    for key in wanted:
        if key not in seen:
            warn(f"No episode's last info has a number under {key!r}.{others}")


def mean(values: Sequence[float]) -> float:
    """The mean of the values that are not NaN, or NaN if there are none."""
    present = [value for value in values if not math.isnan(value)]
    return math.fsum(present) / len(present) if present else math.nan


def interquartile_mean(values: Sequence[float]) -> float:
    """The mean of the middle half, with a quarter of the count, rounded down, cut from each end."""
    cut = len(values) // 4
    return mean(sorted(values)[cut : len(values) - cut])


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean. The same values always give the same interval."""
    sample: Array = np.array(values)
    generator = np.random.default_rng(0)
    means = [sample[generator.integers(len(sample), size=len(sample))].mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, (0.025, 0.975))
    return float(low), float(high)
