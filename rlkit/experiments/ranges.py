"""A search's ranges, and whether each is of integers or of floats."""

import inspect
import typing
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rlkit import checks
from rlkit.adapters.registry import env_maker
from rlkit.errors import UsageError
from rlkit.runners.config import RunConfig


def check_range(key: str, space: dict[str, Any]) -> None:
    checks.known(f"key of the range of {key}", space, ("low", "high", "log", "integer"))
    low, high = (checks.finite(f"{end} of {key}", space.get(end)) for end in ("low", "high"))
    checks.flag(f"integer of {key}", space.get("integer", False))
    if low > high or (checks.flag(f"log of {key}", space.get("log", False)) and low <= 0):
        raise UsageError(f"The range of {key} needs low <= high, and with log a low above 0.")


def with_its_type(key: str, space: dict[str, Any], runs: Iterable[RunConfig]) -> dict[str, Any]:
    """The range with `integer` filled in, unless nothing tells: an env arg of no type, with whole bounds."""
    ends = {end: space[end] for end in ("low", "high")}
    declared = {_declared_type(key, run) for run in runs}
    if "integer" in space:
        integer = space["integer"]
        if not integer and declared == {int}:
            raise UsageError(f"{key} takes only integers. Leave out integer = false.")
    elif declared in ({int}, {float}):
        integer = declared == {int}
    elif any(isinstance(value, float) for value in ends.values()):
        integer = False
    else:
        return space
    if integer and any(value % 1 for value in ends.values()):
        raise UsageError(f"The range of {key} is of integers, so low and high must be whole.")
    return (
        space
        | {end: (int if integer else float)(value) for end, value in ends.items()}
        | {"integer": integer}
    )


def require_type(key: str, space: dict[str, Any]) -> None:
    if "integer" not in space:
        raise UsageError(
            f"The range of {key} may mean integers or floats, and the env's constructor does not say which "
            "it takes. Add integer = true or integer = false to the range."
        )


def _declared_type(key: str, run: RunConfig) -> type | None:
    table, _, name = key.partition(".")
    if table.replace("-", "_") == "env_args":
        assert run.env
        return _env_arg_type(run.env, name)
    settings = getattr(run, table) if name else run
    return _number_type(typing.get_type_hints(type(settings))[(name or table).replace("-", "_")])


def _env_arg_type(env_id: str, name: str) -> type | None:
    """By its annotation, or a default that is a float. One of 0 or 1 may well stand for a float too."""
    if name == "max_episode_steps":  # which gymnasium takes for itself
        return int
    env_maker(env_id, {}, vectorized=False)  # which imports the module that registers it
    with suppress(gymnasium.error.Error, ImportError, NameError, LookupError, TypeError):
        entry: Any = gymnasium.spec(env_id.rpartition(":")[2]).entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
        parameter = inspect.signature(creator, eval_str=True).parameters[name]
        return float if isinstance(parameter.default, float) else _number_type(parameter.annotation)
    return None


def _number_type(annotation: Any) -> type | None:
    options = typing.get_args(annotation) or (annotation,)
    return next((kind for kind in (float, int) if kind in options), None)
