"""Checks on settings, shared by the Python API and the command line."""

import dataclasses
import difflib
import functools
import importlib
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, ParamSpec, TypeVar, cast

from rlkit import sb3_names
from rlkit.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


def count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int. Whole floats pass, because people write 1e6."""
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0 or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(cast(float, value))


def count_or_zero(name: str, value: Any) -> int:
    return count(name, value, least=0)


def seed(name: str, value: Any) -> int:
    if count_or_zero(name, value) >= 2**63:  # the most that TOML holds
        raise UsageError(f"{name} must be below 2**63, not {value}")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not math.isfinite(value) or not low <= value <= high:
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UsageError(f"{name} must be a finite number {span}, not {value!r}")
    return float(value)


def finite(name: str, value: Any) -> float:
    return number(name, value, low=-math.inf)


def positive(name: str, value: Any) -> float:
    if not number(name, value):
        raise UsageError(f"{name} must be above 0")
    return float(value)


def fraction(name: str, value: Any) -> float:
    return number(name, value, high=1.0)


def limit(name: str, value: Any) -> float:
    """`value` as a float above 0, where infinity means no limit."""
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value) or value <= 0:
        raise UsageError(f"{name} must be a number above 0, or inf for no limit, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    return value


def path(name: str, value: Any) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def tags(name: str, value: Any) -> dict[str, str]:
    """As text, so that the 2 of a program equals the 2 of a command line."""
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict, such as {{'feature_version': 2}}, not {value!r}")
    return {str(key): str(tag) for key, tag in value.items()}


def texts(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise UsageError(f"{name} must be a list, such as [{value!r}]")
    return tuple(text(f"each of {name}", item) for item in value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise UsageError(f"{name} must be one of {', '.join(options)}, not {value!r}")
    return value


def known(what: str, names: Iterable[str], options: Collection[str]) -> None:
    """Refuse the first of `names` that is not an option, offering the nearest one."""
    for name in names:
        if name not in options:
            nearest = difflib.get_close_matches(name, options, n=1)
            hint = (
                what.endswith("setting") and sb3_names.explain(name, {each: each for each in options})
            ) or (
                f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(options) or 'none'}."
            )
            raise UsageError(f"Unknown {what} {name!r}. {hint}")


def field_names(settings: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(settings)]


def fields(settings: Any, check: Callable[[str, Any], Any], *names: str) -> None:
    """Check and convert fields of a frozen dataclass. None passes where it is the default."""
    for name in names:
        value = getattr(settings, name)
        if value is not None or getattr(type(settings), name) is not None:
            object.__setattr__(settings, name, check(name, value))


def keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Answer a mistyped keyword with the nearest one. A constructor's include those of its subclass."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        takers = [vars(kind).get("__init__") for kind in type(args[0]).__mro__[:-1]] if is_constructor else []
        parameters = (inspect.signature(taker).parameters.values() for taker in (function, *takers) if taker)
        named = {
            each.name: None for group in parameters for each in group if each.kind is not each.VAR_KEYWORD
        }
        known("setting", kwargs, [name for name in named if name != "self"])
        return function(*args, **kwargs)

    is_constructor = function.__name__ == "__init__"
    return checked


def extra(module: str, packages: str) -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs an extra ({error}). Run: pip install {packages}") from None
