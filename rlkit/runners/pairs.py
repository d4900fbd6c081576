"""KEY=VALUE pairs, as flags and configs spell env args and tags."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from rlkit.errors import UsageError


def parse_tags(pairs: Iterable[str]) -> dict[str, str]:
    found = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in str(pair).partition("="))
        if not equals or not key:
            raise UsageError(f"Expected KEY=VALUE, such as is_slippery=false, not {pair!r}")
        found[key] = text
    return found


def parse_env_args(pairs: Iterable[str]) -> dict[str, Any]:
    return {key: _read_value(text) for key, text in parse_tags(pairs).items()}


def _read_value(text: str) -> Any:
    """A literal of Python or of JSON, or else plain text."""
    for read in (ast.literal_eval, json.loads, float):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    if text.startswith(("[", "(", "{")):
        raise UsageError(
            f"The env arg value {text} is neither Python nor JSON. Put quotes round any text in it."
        )
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def env_args_as_text(env_args: Mapping[str, Any]) -> list[str] | None:
    """What `parse_env_args` reads back unchanged, or None if some value is no literal."""
    pairs = [f"{key}={value!r}" for key, value in env_args.items()]
    with suppress(UsageError):
        if [f"{key}={value!r}" for key, value in parse_env_args(pairs).items()] == pairs:
            return pairs
    return None
