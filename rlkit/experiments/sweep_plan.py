"""Reads and checks a sweep's TOML file: a run's config, and a [sweep] table of what to vary.

It also names the variants, and decides whether each search range is of integers or floats.
"""

import hashlib
import inspect
import itertools
import re
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rlkit import checks
from rlkit.adapters.registry import env_maker
from rlkit.config.run import RunConfig
from rlkit.config.tables import merged, read_table, resolve
from rlkit.errors import UsageError
from rlkit.settings import Count, Settings

_TABLES = "agent", "algo", "env_args"

Variant = dict[str, object]
"""The values that one run gives to the swept settings, by keys such as algo.lr."""
Range = dict[str, float]
"""A search range: `low`, `high`, and optionally the flags `log` and `integer`."""


def _dotted(name: str, table: object) -> dict[str, object]:
    """Flattens nested tables to dotted keys, because TOML reads an unquoted `algo.lr` as a nested table."""
    if not isinstance(table, dict):
        raise UsageError(f"{name} must be a table, [sweep.{name}].")
    flat: dict[str, object] = {}
    for key, value in table.items():
        is_table = key.replace("-", "_") in _TABLES and isinstance(value, dict)
        flat |= {f"{key.replace('-', '_')}.{k}": v for k, v in value.items()} if is_table else {key: value}
    return flat


def _distinct_seeds(name: str, seeds: object) -> tuple[int, ...]:
    if not isinstance(seeds, list | tuple) or not seeds:
        raise UsageError(f"{name} must be a list such as [0, 1, 2], not {seeds!r}")
    return tuple(dict.fromkeys(checks.seed("each seed", seed) for seed in seeds))


@dataclass(frozen=True)
class SweepPlan(Settings):
    base: dict[str, Any]
    """The rest of the file."""
    seeds: Annotated[tuple[int, ...], _distinct_seeds] = (0, 1, 2)
    grid: Annotated[dict[str, Any], _dotted] = field(default_factory=dict)
    """Lists of values, of which every combination is run."""
    search: Annotated[dict[str, Any], _dotted] = field(default_factory=dict)
    """For Optuna: lists of choices, or ranges with low, high and perhaps log and integer."""
    trials: Count = 20
    episodes: Count = 100
    """To evaluate each run on."""
    cores_per_run: Count = 1
    has_trained: bool = False
    """Then `base` can no longer be changed, so a setting in it that does nothing is not refused."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid and self.search:
            raise UsageError("Give a grid or a search, not both. A search takes lists of choices too.")
        if "seed" in self.base | self.grid | self.search:
            raise UsageError("Give the seeds as a list in [sweep], as in seeds = [0, 1, 2].")
        for key, values in (self.grid | self.search).items():
            if isinstance(values, dict) and key in self.search:
                check_range(key, values)
            elif not isinstance(values, list) or not values:
                raise UsageError(f"{key} needs a list of values to try, not {values!r}")
        # Resolve the variants before any run starts, so that a typo fails early.
        candidates = {k: [v["low"], v["high"]] if isinstance(v, dict) else v for k, v in self.search.items()}
        firsts = {key: values[0] for key, values in candidates.items()}
        variants = self.variants() + [{key: value} for key in candidates for value in candidates[key]]
        runs = [self._resolved(firsts | variant, 0)[1] for variant in variants]
        for parts in zip(*((run, run.agent, run.algo) for run in runs), strict=True):
            never_used = set.intersection(*(set(part.unused()) for part in parts))
            if self.has_trained:
                never_used &= {key.rpartition(".")[2].replace("-", "_") for key in self.grid}
            for part in parts:
                part.refuse_unused({name: part.unused()[name] for name in sorted(never_used)})
        self.search.update({key: with_its_type(key, space, runs) for key, space in self.ranges.items()})

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: space for key, space in self.search.items() if isinstance(space, dict)}

    @classmethod
    def read(cls, path: Path, has_trained: bool = False) -> "SweepPlan":
        table = read_table(path)
        try:
            if not isinstance(sweep_table := table.pop("sweep", {}), dict):
                raise UsageError("sweep must be a table, [sweep].")
            sweep_table = {key.replace("-", "_"): value for key, value in sweep_table.items()}
            checks.known(
                "[sweep] setting",
                sweep_table,
                [name for name in cls.declared() if name not in ("base", "has_trained")],
            )
            return cls(merged(table), **sweep_table, has_trained=has_trained)
        except UsageError as error:
            raise UsageError(f"In {path}: {error}") from None

    def variants(self) -> list[Variant]:
        combinations = (
            dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())
        )
        return list({label(variant): variant for variant in combinations}.values())

    def config(self, variant: Mapping[str, object], seed: int) -> tuple[str, RunConfig]:
        """Returns the algorithm and config, without settings it does not use, such as serial `workers`."""
        algorithm, run = self._resolved(variant, seed)
        return algorithm, run.without_unused()

    def _resolved(self, variant: Mapping[str, object], seed: int) -> tuple[str, RunConfig]:
        nested: dict[str, Any] = {"seed": seed}
        for key, value in variant.items():
            name, _, inner = key.partition(".")
            nested |= (
                {name: nested.get(name, {}) | {inner: value}} if inner and name in _TABLES else {key: value}
            )
        env_arg_overrides = nested.pop("env_args") if isinstance(nested.get("env_args"), dict) else {}
        algorithm, run = resolve(self.base, nested)
        run = replace(run, env_args={**run.env_args, **env_arg_overrides})
        if not run.env or not (run.steps or run.iterations or run.max_seconds):
            raise UsageError("Each run needs an env, and steps, iterations or max_seconds.")
        return algorithm, run


def label(variant: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in variant.items()) or "base"


def folder_name(variant: Mapping[str, object]) -> str:
    """Safe on any file system, and with a hash because not all tell upper case from lower."""
    words = re.sub(r"[^A-Za-z0-9_.=-]+", "_", label(variant))[:80]
    return f"{words}-{hashlib.sha256(label(variant).encode()).hexdigest()[:8]}"


def check_range(key: str, space: Mapping[str, object]) -> None:
    checks.known(f"key of the range of {key}", space, ("low", "high", "log", "integer"))
    low, high = (checks.finite(f"{end} of {key}", space.get(end)) for end in ("low", "high"))
    checks.flag(f"integer of {key}", space.get("integer", False))
    if low > high or (checks.flag(f"log of {key}", space.get("log", False)) and low <= 0):
        raise UsageError(f"The range of {key} needs low <= high, and with log a low above 0.")


def with_its_type(key: str, space: Range, runs: Iterable[RunConfig]) -> Range:
    """Fills in the range's `integer`, unless it is ambiguous: an untyped env arg with integer bounds."""
    bounds = {end: space[end] for end in ("low", "high")}
    declared = {_declared_type(key, run) for run in runs}
    if "integer" in space:
        integer = space["integer"]
        if not integer and declared == {int}:
            raise UsageError(f"{key} takes only integers. Leave out integer = false.")
    elif declared in ({int}, {float}):
        integer = declared == {int}
    elif any(isinstance(value, float) for value in bounds.values()):
        integer = False
    else:
        return space
    if integer and any(value % 1 for value in bounds.values()):
        raise UsageError(f"The range of {key} is of integers, so low and high must be whole.")
    return (
        space
        | {end: (int if integer else float)(value) for end, value in bounds.items()}
        | {"integer": integer}
    )


def require_type(key: str, space: Range) -> None:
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
    return _number_type(settings.declared()[(name or table).replace("-", "_")].type)


def _env_arg_type(env_id: str, name: str) -> type | None:
    """Infers the type from a float default, or else the annotation. An int default may stand for a float."""
    if name == "max_episode_steps":  # gymnasium.make handles this one itself
        return int
    env_maker(env_id, {}, vectorized=False)  # imports the module that registers the env
    with suppress(gymnasium.error.Error, ImportError, NameError, LookupError, TypeError):
        entry: Any = gymnasium.spec(env_id.rpartition(":")[2]).entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
        parameter = inspect.signature(creator, eval_str=True).parameters[name]
        return float if isinstance(parameter.default, float) else _number_type(parameter.annotation)
    return None


def _number_type(annotation: object) -> type | None:
    options = typing.get_args(annotation) or (annotation,)
    return next((kind for kind in (float, int) if kind in options), None)
