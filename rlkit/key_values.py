"""Env args and tags, which flags and configs spell as KEY=VALUE."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated

from rlkit import checks
from rlkit.errors import UsageError


def split_key_values(texts: Iterable[object]) -> dict[str, str]:
    found = {}
    for text in texts:
        key, equals, value = (part.strip() for part in str(text).partition("="))
        if not equals or not key:
            raise UsageError(f"Expected KEY=VALUE, such as is_slippery=false, not {text!r}")
        found[key] = value
    return found


def parse_env_args(texts: Iterable[object]) -> dict[str, object]:
    return {key: _read_value(value) for key, value in split_key_values(texts).items()}


def env_args_as_text(env_args: Mapping[str, object]) -> list[str] | None:
    """What `parse_env_args` reads back unchanged, or None if some value is not a literal."""
    texts = [f"{key}={value!r}" for key, value in env_args.items()]
    with suppress(UsageError):
        if [f"{key}={value!r}" for key, value in parse_env_args(texts).items()] == texts:
            return texts
    return None


def _read_value(text: str) -> object:
    """A literal of Python or of JSON, or else plain text."""
    for read in (ast.literal_eval, json.loads, float):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    if text.startswith(("[", "(", "{")):
        raise UsageError(
            f"The env arg value {text} is neither Python nor JSON. Put quotes round any text in it."
        )
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _checked_env_args(name: str, value: object) -> dict[str, object]:
    if isinstance(value, list | tuple):
        return parse_env_args(value)
    if not isinstance(value, Mapping | None):
        raise UsageError(f'{name} must be a table, or a list such as ["KEY=VALUE"], not {value!r}')
    return dict(value or {})


def _checked_tags(name: str, value: object) -> dict[str, str]:
    return split_key_values(value) if isinstance(value, list | tuple) else checks.tags(name, value)


EnvArgs = Annotated[Mapping[str, object], _checked_env_args]
Tags = Annotated[Mapping[str, str], _checked_tags]
