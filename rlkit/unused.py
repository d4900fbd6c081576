"""Settings that would have no effect. They are refused, unless they are at their defaults.

A settings dataclass says which those are in its method `unused`, with a reason for each. A default always
passes, since a run writes every setting into its config.toml.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rlkit.errors import UsageError

T = TypeVar("T")


class UnusedSetting(UsageError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def unless(is_used: object, reason: str, *names: str) -> dict[str, str]:
    return {} if is_used else dict.fromkeys(names, reason)


def refuse(settings: Any, reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        if (value := getattr(settings, name)) != getattr(type(settings), name):
            raise UnusedSetting(f"{name}={value!r} does nothing {reason}, or leave it out.", name)


def at_defaults(settings: T, names: Iterable[str]) -> T:
    return dataclasses.replace(settings, **{name: getattr(type(settings), name) for name in names})  # type: ignore[type-var]


def made_without(make: Callable[..., T], settings: Mapping[str, Any]) -> T:
    """`make(**settings)`, less those that it has no use for. For what a run has already trained with."""
    try:
        return make(**settings)
    except UnusedSetting as error:
        if error.name not in settings:
            raise
        rest = {name: value for name, value in settings.items() if name != error.name}
    return made_without(make, rest)
