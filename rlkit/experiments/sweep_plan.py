"""A sweep's TOML file: a run's config, and in [sweep] what to vary."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlkit import checks, unused
from rlkit.errors import UsageError
from rlkit.experiments.ranges import check_range, with_its_type
from rlkit.runners.config import RunConfig
from rlkit.runners.config_tables import merged, read_table, resolve

_TABLES = "agent", "algo", "env_args"


@dataclass(frozen=True)
class SweepPlan:
    base: dict[str, Any]
    """The rest of the file."""
    seeds: tuple[int, ...] = (0, 1, 2)
    grid: dict[str, Any] = field(default_factory=dict)
    """Lists of values, of which every combination is run."""
    search: dict[str, Any] = field(default_factory=dict)
    """For Optuna: lists of choices, or ranges with low, high and perhaps log and integer."""
    trials: int = 20
    episodes: int = 100
    """To evaluate each run on."""
    cores_per_run: int = 1
    has_trained: InitVar[bool] = False
    """Then `base` can no longer be changed, so a setting in it that does nothing is not refused."""

    def __post_init__(self, has_trained: bool) -> None:
        checks.fields(self, checks.count, "trials", "episodes", "cores_per_run")
        if not isinstance(self.seeds, list | tuple) or not self.seeds:
            raise UsageError(f"seeds must be a list such as [0, 1, 2], not {self.seeds!r}")
        object.__setattr__(
            self, "seeds", tuple(dict.fromkeys(checks.seed("each seed", s) for s in self.seeds))
        )
        for name in ("grid", "search"):
            object.__setattr__(self, name, _dotted(name, getattr(self, name)))
        if self.grid and self.search:
            raise UsageError("Give a grid or a search, not both. A search takes lists of choices too.")
        if "seed" in self.base | self.grid | self.search:
            raise UsageError("Give the seeds as a list in [sweep], as in seeds = [0, 1, 2].")
        for key, values in (self.grid | self.search).items():
            if isinstance(values, dict) and key in self.search:
                check_range(key, values)
            elif not isinstance(values, list) or not values:
                raise UsageError(f"{key} needs a list of values to try, not {values!r}")
        # Before any run starts, so that a typing slip costs no time.
        ends = {k: [v["low"], v["high"]] if isinstance(v, dict) else v for k, v in self.search.items()}
        firsts = {key: values[0] for key, values in ends.items()}
        variants = self.variants() + [{key: value} for key in ends for value in ends[key]]
        runs = [self._resolved(firsts | variant, 0)[1] for variant in variants]
        for parts in zip(*((run, run.agent, run.algo) for run in runs), strict=True):
            never_used = set.intersection(*(set(part.unused()) for part in parts))
            if has_trained:
                never_used &= {key.rpartition(".")[2].replace("-", "_") for key in self.grid}
            for part in parts:
                unused.refuse(part, {name: part.unused()[name] for name in sorted(never_used)})
        self.search.update({key: with_its_type(key, space, runs) for key, space in self.ranges.items()})

    @property
    def ranges(self) -> dict[str, dict[str, Any]]:
        return {key: space for key, space in self.search.items() if isinstance(space, dict)}

    @classmethod
    def read(cls, path: Path, has_trained: bool = False) -> "SweepPlan":
        table = read_table(path)
        try:
            if not isinstance(own := table.pop("sweep", {}), dict):
                raise UsageError("sweep must be a table, [sweep].")
            own = {key.replace("-", "_"): value for key, value in own.items()}
            checks.known("[sweep] setting", own, checks.field_names(cls)[1:])
            return cls(merged(table), **own, has_trained=has_trained)
        except UsageError as error:
            raise UsageError(f"In {path}: {error}") from None

    def variants(self) -> list[dict[str, Any]]:
        every = (
            dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())
        )
        return list({label(variant): variant for variant in every}.values())

    def config(self, variant: Mapping[str, Any], seed: int) -> tuple[str, RunConfig]:
        """Without what is there only for other variants, such as `workers` in serial mode."""
        algorithm, run = self._resolved(variant, seed)
        return algorithm, run.without_unused()

    def _resolved(self, variant: Mapping[str, Any], seed: int) -> tuple[str, RunConfig]:
        nested: dict[str, Any] = {"seed": seed}
        for key, value in variant.items():
            name, _, inner = key.partition(".")
            nested |= (
                {name: nested.get(name, {}) | {inner: value}} if inner and name in _TABLES else {key: value}
            )
        own_args = nested.pop("env_args") if isinstance(nested.get("env_args"), dict) else {}
        algorithm, run = resolve(self.base, nested)
        run = replace(run, env_args=(*run.env_args, *(f"{key}={value!r}" for key, value in own_args.items())))
        if not run.env or not (run.steps or run.iterations or run.max_seconds):
            raise UsageError("Each run needs an env, and steps, iterations or max_seconds.")
        return algorithm, run


def label(variant: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in variant.items()) or "base"


def folder_name(variant: Mapping[str, Any]) -> str:
    """Safe on any file system, and with a hash because not all tell upper case from lower."""
    words = re.sub(r"[^A-Za-z0-9_.=-]+", "_", label(variant))[:80]
    return f"{words}-{hashlib.sha256(label(variant).encode()).hexdigest()[:8]}"


def _dotted(name: str, table: Any) -> dict[str, Any]:
    """`algo.lr = ...` is a table within a table to TOML, unless the key has quotes."""
    if not isinstance(table, dict):
        raise UsageError(f"{name} must be a table, [sweep.{name}].")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = key.replace("-", "_") in _TABLES and isinstance(value, dict)
        flat |= {f"{key.replace('-', '_')}.{k}": v for k, v in value.items()} if is_table else {key: value}
    return flat
