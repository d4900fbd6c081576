"""Checks on settings, shared by the Python API and the command line."""

import difflib
import functools
import importlib
import inspect
import math
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from types import ModuleType
from typing import ParamSpec, TypeGuard, TypeVar, cast

from rlkit import sb3_names
from rlkit.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


def integer(name: str, value: object) -> int:
    """`value` as an int. Whole floats pass, because people write 1e6."""
    if not _is_number(value) or value % 1 != 0:
        raise UsageError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def real(name: str, value: object) -> float:
    if not _is_number(value) or math.isnan(value):
        raise UsageError(f"{name} must be a number, not {value!r}")
    return float(value)


def count(name: str, value: object, least: int = 1) -> int:
    if not _is_number(value) or value % 1 != 0 or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def count_or_zero(name: str, value: object) -> int:
    return count(name, value, least=0)


def seed(name: str, value: object) -> int:
    if (whole := count_or_zero(name, value)) >= 2**63:  # the most that TOML holds
        raise UsageError(f"{name} must be below 2**63, not {value}")
    return whole


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    if not _is_number(value) or not math.isfinite(value) or not low <= value <= high:
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UsageError(f"{name} must be a finite number {span}, not {value!r}")
    return float(value)


def finite(name: str, value: object) -> float:
    return number(name, value, low=-math.inf)


def positive(name: str, value: object) -> float:
    if not (checked := number(name, value)):
        raise UsageError(f"{name} must be above 0")
    return checked


def fraction(name: str, value: object) -> float:
    return number(name, value, high=1.0)


def limit(name: str, value: object) -> float:
    """`value` as a float above 0, where infinity means no limit."""
    if not _is_number(value) or math.isnan(value) or value <= 0:
        raise UsageError(f"{name} must be a number above 0, or inf for no limit, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    return value


def path(name: str, value: object) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def tags(name: str, value: object) -> dict[str, str]:
    """As text, so that the 2 of a program equals the 2 of a command line."""
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict, such as {{'feature_version': 2}}, not {value!r}")
    return {str(key): str(tag) for key, tag in value.items()}


def sequence(name: str, value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise UsageError(f"{name} must be a list, such as [{value!r}]")
    return value


def texts(name: str, value: object) -> tuple[str, ...]:
    return tuple(text(f"each of {name}", item) for item in sequence(name, value))


def choice(name: str, value: object, options: Sequence[T]) -> T:
    if not isinstance(value, Hashable) or value not in options:
        raise UsageError(f"{name} must be one of {', '.join(map(str, options))}, not {value!r}")
    return cast(T, value)


def nearest(name: str, options: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, options, n=1)), None)


def known(what: str, names: Iterable[str], options: Collection[str]) -> None:
    """Refuse the first of `names` that is not an option, offering the nearest one."""
    for name in names:
        if name not in options:
            meant = nearest(name, options)
            hint = f"Did you mean {meant!r}?" if meant else f"Choose from {', '.join(options) or 'none'}."
            if what.endswith("setting"):
                hint = sb3_names.explain(name, {each: each for each in options}) or hint
            raise UsageError(f"Unknown {what} {name!r}. {hint}")


def keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Answer a mistyped keyword with the nearest one."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        known("setting", kwargs, names)
        return function(*args, **kwargs)

    return checked


def extra(module: str, packages: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs an extra ({error}). Run: pip install {packages}") from None


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)
