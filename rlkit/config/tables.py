"""A run's settings as TOML tables: describing a run, and resolving files and presets into settings."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from rlkit import checks, distributed, user_code
from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.registry import name_in_a_config
from rlkit.adapters.source import EnvLike
from rlkit.agents import NetworkAgent
from rlkit.algos import Algo, Linear
from rlkit.algos.schedules import Function, as_plain, as_schedule
from rlkit.config import classes, trust
from rlkit.config.run import RunConfig
from rlkit.errors import UsageError
from rlkit.key_values import env_args_as_text
from rlkit.samplers import SAMPLERS, Sampler
from rlkit.settings import Settings

_PRESETS = Path(__file__).parent / "presets"


def describe_env(source: EnvSource) -> dict[str, object]:
    """Returns the env's config entries, without those that no file can hold.

    The env is named only if its args and preprocessing are too, so that no command makes another task of it.
    """
    settings = source.settings
    code = {"env_args": env_args_as_text(settings.env_args), "preprocess": _text_of(settings.preprocess)}
    entries = settings.as_dict(only=EnvSettings) | code
    entries["vectorized"] = settings.vectorized and isinstance(source.env, str)
    is_whole = all(text is not None or not getattr(settings, key) for key, text in code.items())
    entries = {"env": name_in_a_config(source.env) if is_whole else None, **entries}
    return {key: value for key, value in entries.items() if value is not None}


def _text_of(function: EnvLike | None) -> str | None:
    if not callable(function):
        return function
    return user_code.name_of(function) if user_code.is_importable(function) else None


def describe_run(
    sampler: Sampler, agent: NetworkAgent, algo: Algo, extras: Mapping[str, object]
) -> dict[str, Any]:
    """Returns every resolved setting. `python_only` lists the parts that a config file cannot express."""
    env, modules = describe_env(sampler.source), classes.module_names(agent)
    is_serializable = {
        "env": "env" in env,
        **{key: key in env or not getattr(sampler.settings, key) for key in ("env_args", "preprocess")},
        "algorithm": classes.can_be_rebuilt(algo),
        "agent_class": classes.can_be_rebuilt(agent),
        **{role: role in modules or agent.arguments.get(role, "None") == "None" for role in classes.MODULES},
        "optimizer": getattr(algo, "make_optimizer", None) is None,
        "sampler": type(sampler) in SAMPLERS.values(),
        **{
            f"algo.{name}": value.is_importable
            for name, value in algo.settings.as_dict().items()
            if isinstance(value, Function)
        },
    }
    left_out = {*EnvSettings.declared(), *sampler.settings.unused()}
    agent_settings, algo_settings = _as_table(agent.settings), _as_table(algo.settings)
    # Omit a seed that equals its default (the sampler's or the agent's), so that `--seed` changes them all.
    for table, default in ((agent_settings, sampler.seed), (algo_settings, agent.seed)):
        if table.get("seed") == default:
            del table["seed"]
    config = {
        "algorithm": classes.own_class(algo) or algo.name,
        "agent_class": classes.own_class(agent),
        **modules,
        **env,
        "python_only": [part for part, is_saved in is_serializable.items() if not is_saved] or None,
        **extras,
        **{name: value for name, value in sampler.settings.as_dict().items() if name not in left_out},
        "ranks": distributed.world_size() if distributed.world_size() > 1 else None,
        "device": str(agent.device).removesuffix(f":{agent.device.index}" * (distributed.world_size() > 1)),
        "agent": agent_settings,
        "algo": algo_settings,
    }
    return {key: value for key, value in config.items() if value is not None}


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the [agent] and [algo] tables into keys that are spelled like the flags, such as algo.lr."""
    tables = {
        f"{name}.{key}": value for name in ("agent", "algo") for key, value in config.get(name, {}).items()
    }
    return {key: value for key, value in config.items() if key not in ("agent", "algo")} | tables


def to_toml(config: Mapping[str, object]) -> bytes:
    return tomli_w.dumps(config).encode()


def read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"The config {path} is not TOML in UTF-8: {error}") from None


def presets(algorithm: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_PRESETS / algorithm).glob("*.toml"))}


def resolve(*tables: Mapping[str, object]) -> tuple[str, RunConfig]:
    """Returns a run's algorithm and settings, from tables in the form of config.toml. Later tables win.

    The tables override any `preset` that they name, which overrides the algorithm's defaults.
    """
    table = merged(*tables)
    if parts := table.pop("python_only", None):
        named = (
            f"{part} {table[part]}" if part in table else part for part in checks.texts("python_only", parts)
        )
        raise UsageError(
            f"this run's {' and '.join(named)} came from Python code. Use that program, with resume=True to "
            "continue the run."
        )
    if "sweep" in table:
        raise UsageError("This is a sweep. Run it with: rlkit sweep FILE")
    if not (algorithm := table.pop("algorithm", None)):
        raise UsageError(
            'Name the algorithm first, as in `rlkit train ppo ...`, or algorithm = "ppo" in a file.'
        )
    kind = classes.algorithm_class(algorithm)
    agent_kind = classes.agent_class(kind, table.get("agent_class"))
    if table["agent"].pop("cuda_graphs", None) is not None and table["algo"].get("compile") is False:
        # The file has format 1, in which compile = false was the default and referred to torch.compile.
        del table["algo"]["compile"]
    table.pop("ranks", None)  # only a record of what torchrun started, not a setting
    if (preset := table.pop("preset", None)) is not None:
        checks.known(f"{algorithm} preset", [checks.text("preset", preset)], presets(kind.name))
        table = merged(_preset(presets(kind.name)[preset], table.get("steps")), table)
    own_defaults = {"agent": classes.own_defaults(agent_kind), "algo": classes.own_defaults(kind)}
    steps = None if table.get("steps") is None else checks.count("steps", table["steps"])
    table = merged({"algo": {"planned_steps": steps}}, kind.run_defaults(steps), own_defaults, table)
    for name, settings in (("agent", agent_kind.Settings), ("algo", kind.Settings)):
        table[name] = settings.from_keywords(table[name], f"[{name}] setting")
    run = RunConfig.from_keywords(table)
    if preset is None:
        return algorithm, run
    return algorithm, run.without_unused(
        resolve(read_table(presets(kind.name)[preset]), {"algorithm": kind.name})[1]
    )


def _preset(path: Path, steps: object) -> dict[str, object]:
    """Reads a preset, and stretches its linear schedules to fit `steps`."""
    table = merged(read_table(path))
    stretch = 1 if steps is None else checks.count("steps", steps) / table["steps"]
    for key, value in table["algo"].items():
        if isinstance(value, str) and isinstance(schedule := as_schedule(key, value), Linear):
            table["algo"][key] = Linear(schedule.start, schedule.end, max(1, round(schedule.steps * stretch)))
    return table


def read_config(
    path: Path, *overrides: Mapping[str, object], trust_code: bool = True, replaced: Collection[str] = ()
) -> tuple[str, RunConfig]:
    """Reads and resolves a config file.

    Without `trust_code`, any code that the file names must be the user's own, or be overridden. `replaced`
    lists other keys whose values the caller will not use.
    """
    table = read_table(path)
    try:
        if not merged(table).get("python_only"):  # `resolve` refuses these before it imports anything
            trust.require_for_training(merged(table), trust_code, set(replaced).union(*overrides))
        return resolve(table, *overrides)
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None


def merged(*tables: Mapping[str, object]) -> dict[str, Any]:
    """Merges tables. Later ones win, key by key within [agent] and [algo]. Keys may use hyphens."""
    result: dict[str, Any] = {"agent": {}, "algo": {}}
    for table in tables:
        for key, value in table.items():
            if key not in ("agent", "algo"):
                result[key.replace("-", "_")] = value
            elif isinstance(value, Mapping):
                result[key] |= {name.replace("-", "_"): setting for name, setting in value.items()}
            else:
                raise UsageError(f"expected a table with each [{key}] setting, not {value!r}")
    return result


def _as_table(settings: Settings) -> dict[str, object]:
    return {key: as_plain(value) for key, value in settings.as_dict().items() if value is not None}
