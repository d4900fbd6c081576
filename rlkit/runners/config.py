"""A run's settings: one dataclass is the flags of `rlkit train`, their help, and config.toml."""

import ast
import dataclasses
import json
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tomli_w
import tyro

from rlkit import checks
from rlkit.adapters import EnvSource
from rlkit.agents import NetworkAgent
from rlkit.algos import ALGORITHMS, Algo, Linear
from rlkit.algos.schedules import as_schedule
from rlkit.errors import UsageError
from rlkit.runners.curriculum import checked_stages
from rlkit.samplers import SAMPLERS, Sampler
from rlkit.system import ranks

_PRESETS = Path(__file__).parent.parent / "presets"


@dataclass(frozen=True)
class RunnerSettings:
    checkpoint_every_seconds: float = 60.0
    """Training time between checkpoints. There is always one at the end."""
    checkpoint_every_steps: int | None = None
    """Also save at each multiple of this many steps."""
    checkpoint_every_iterations: int | None = None
    """Also save after each this many batches."""
    keep_checkpoints: int = 3
    """How many of the latest to keep. The best is kept too."""
    eval_every_steps: int | None = None
    """Evaluate the greedy policy at each multiple of this many steps."""
    eval_episodes: int = 20
    """Episodes in each such evaluation."""
    eval_workers: int = 0
    """Processes for each such evaluation."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info, such as success, whose means are logged."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run folder."""
    stages: tyro.conf.Suppress[tuple[Any, ...]] = ()
    """A `Curriculum`."""

    def __post_init__(self) -> None:
        counts = "checkpoint_every_steps", "checkpoint_every_iterations", "keep_checkpoints"
        checks.fields(self, checks.count, *counts, "eval_every_steps", "eval_episodes")
        checks.fields(self, partial(checks.count, least=0), "eval_workers")
        checks.fields(self, checks.limit, "checkpoint_every_seconds")
        checks.fields(self, checks.texts, "info_keys")
        checks.fields(self, checks.flag, "tensorboard")
        checks.fields(self, checked_stages, "stages")


@dataclass(frozen=True)
class _Basics:
    env: str | None = None
    """An id that gymnasium.make takes, such as Taxi-v4 or my_module:MyEnv-v0."""
    env_args: tuple[str, ...] = ()
    """Keywords for the env, each as KEY=VALUE."""
    preprocess: str | None = None
    """atari, car-racing, or a module:function that wraps each env."""
    steps: int | None = None
    """Env steps in all. The run ends with the first batch that reaches them."""
    iterations: int | None = None
    """Stop after this many batches."""
    max_seconds: float | None = None
    """Stop after this much training time."""
    target_return: float | None = None
    """Stop once the mean return reaches this: in evaluation if there is any, else over 100 episodes."""
    seed: int | None = None
    """Seed of the whole run. Default: drawn, and recorded."""
    mode: Literal["serial", "cpu", "gpu", "async", "ray"] = "serial"
    """serial: all in this process. cpu: workers step and act. gpu: workers step and a server acts.
    async: sampling goes on while the algo learns. ray: Ray actors step and act."""
    workers: int | None = None
    """Worker processes. Default: the usable cores, less those for a server and an async learner."""
    inference: Literal["server", "workers"] | None = None
    """Who acts in async mode. Default: a server if the device may be a GPU."""
    address: str | None = None
    """The cluster to join in ray mode. Default: a local Ray."""
    overlap: bool = False
    """In ray mode, go on sampling while the algo learns."""
    n_envs: int = 8
    """Envs that are stepped side by side."""
    horizon: int = 128
    """Rows of each env in a batch."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto takes a GPU for images and large models."""
    masks: bool = True
    """Apply the env's action masks."""
    mask_key: str | None = None
    """The mask's key in the observation or info, if it is not action_mask."""
    duration_key: str | None = None
    """The key of info with each step's duration, if the env's metadata does not name it."""
    vectorized: bool = False
    """Use the id's own vector env, as CartPole-v1 and the ALE games have."""
    timeout: float = 300.0
    """Seconds that one call of an env may take before it counts as stuck."""
    restarts: int = 0
    """How many times a failed env or worker is made anew, before a failure ends the run."""
    init: str | None = None
    """A run or checkpoint to take the first weights from."""
    ignore_tags: tuple[str, ...] = ()
    """Tags that may differ from those of --init."""
    tags: tuple[str, ...] = ()
    """Your own versions to record and check, each as KEY=VALUE."""


@dataclass(frozen=True)
class RunConfig(RunnerSettings, _Basics):
    agent: Any = None
    algo: Any = None
    """The `Settings` of the algorithm, and of its agent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for check, names in (
            (checks.text, ("env", "device", "mask_key", "init", "preprocess", "duration_key", "address")),
            (checks.texts, ("ignore_tags", "tags")),
            (checks.finite, ("target_return",)),
            (partial(checks.count, least=0), ("restarts",)),
            (checks.count, ("steps", "iterations", "workers", "n_envs", "horizon")),
            (checks.limit, ("max_seconds", "timeout")),
            (checks.seed, ("seed",)),
            (checks.flag, ("masks", "vectorized", "overlap")),
        ):
            checks.fields(self, check, *names)
        checks.choice("mode", self.mode, SAMPLERS)
        parse_env_args(self.env_args)
        parse_tags(self.tags)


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


def describe_env(source: EnvSource) -> dict[str, Any]:
    """Its entries of a config. They lack `env` if no file can hold it."""
    env_args = env_args_as_text(source.env_args)
    is_text = source.id is not None and env_args is not None and not callable(source.preprocess)
    named = {"env": source.id, "env_args": env_args, "preprocess": source.preprocess} if is_text else {}
    return named | {
        name: getattr(source, name) for name in ("vectorized", "masks", "mask_key", "duration_key")
    }


def describe_run(
    sampler: Sampler, agent: NetworkAgent, algo: Algo, extras: Mapping[str, Any]
) -> dict[str, Any]:
    """Every resolved setting. `python_only` lists the parts that no file can hold."""
    env = describe_env(sampler.source)
    python_only = [] if "env" in env else ["env"]
    agent_settings, algo_settings = _as_table(agent.settings), _as_table(algo.settings)
    # A seed that follows from the one above it is left out, so that `--seed` changes them all.
    for table, default in ((agent_settings, sampler.seed), (algo_settings, agent.seed)):
        if table.get("seed") == default:
            del table["seed"]
    config = {
        "algorithm": algo.name,
        **env,
        "python_only": python_only + ([agent.own_module] if agent.own_module else []) or None,
        **extras,
        **{
            name: getattr(sampler, name)
            for name in ("seed", "mode", "workers", "inference", "n_envs", "horizon", "timeout", "restarts")
        },
        "address": sampler.address,
        "overlap": sampler.overlap,
        "ranks": ranks.count() if ranks.count() > 1 else None,
        "device": str(agent.device).removesuffix(f":{agent.device.index}" * (ranks.count() > 1)),
        "agent": agent_settings,
        "algo": algo_settings,
    }
    return {key: value for key, value in config.items() if value is not None}


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys of the tables spelled as the flags are, such as algo.lr."""
    tables = {
        f"{name}.{key}": value for name in ("agent", "algo") for key, value in config.get(name, {}).items()
    }
    return {key: value for key, value in config.items() if key not in ("agent", "algo")} | tables


def to_toml(config: Mapping[str, Any]) -> bytes:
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


def resolve(*tables: Mapping[str, Any]) -> tuple[str, RunConfig]:
    """The algorithm and the settings of a run, from tables in the form of config.toml. Later ones win.

    Beneath them lie the `preset` that they name, if any, and the algorithm's own defaults.
    """
    table = merged(*tables)
    if parts := table.pop("python_only", None):
        raise UsageError(f"this run's {' and '.join(parts)} came from Python code. Run that program again.")
    if not (algorithm := table.pop("algorithm", None)):
        raise UsageError("Name the algorithm first, as in: rlkit train ppo --env Taxi-v4 --steps 3e5")
    checks.known("algorithm", [checks.text("algorithm", algorithm)], ALGORITHMS)
    kind = ALGORITHMS[algorithm]
    table.pop("ranks", None)  # a record of what torchrun started, which no setting can change
    if (preset := table.pop("preset", None)) is not None:
        checks.known(f"{algorithm} preset", [checks.text("preset", preset)], presets(algorithm))
        table = merged(_preset(presets(algorithm)[preset], table.get("steps")), table)
    steps = None if table.get("steps") is None else checks.count("steps", table["steps"])
    table = merged(kind.run_defaults(steps), table)
    env_args = table.get("env_args", [])
    if not isinstance(env_args, list | tuple | dict):
        raise UsageError(f'env_args must be a table, or a list such as ["KEY=VALUE"], not {env_args!r}')
    is_table = isinstance(env_args, dict)
    table["env_args"] = tuple(f"{key}={env_args[key]!r}" if is_table else key for key in env_args)
    if isinstance(table.get("tags"), dict):
        table["tags"] = [f"{key}={value}" for key, value in table["tags"].items()]
    for name, settings in (("agent", kind.Agent.Settings), ("algo", kind.Settings)):
        table[name] = _from_table(settings, table[name], f"[{name}] setting")
    return algorithm, _from_table(RunConfig, table, "setting")


def _preset(path: Path, steps: Any) -> dict[str, Any]:
    """With its schedules stretched to fit another number of steps."""
    table = merged(read_table(path))
    stretch = 1 if steps is None else checks.count("steps", steps) / table["steps"]
    for key, value in table["algo"].items():
        if isinstance(value, str) and isinstance(line := as_schedule(key, value), Linear):
            table["algo"][key] = Linear(line.start, line.end, max(1, round(line.steps * stretch)))
    return table


def read_config(path: Path, *overrides: Mapping[str, Any]) -> tuple[str, RunConfig]:
    table = read_table(path)
    try:
        return resolve(table, *overrides)
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None


def merged(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Later ones win, key by key within [agent] and [algo]. Keys may be spelled as the flags are."""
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


def as_keywords(settings: Any) -> dict[str, Any]:
    return {entry.name: getattr(settings, entry.name) for entry in dataclasses.fields(settings)}


def _as_table(settings: Any) -> dict[str, Any]:
    given = ((key, value) for key, value in as_keywords(settings).items() if value is not None)
    return {key: str(value) if isinstance(value, Linear) else value for key, value in given}


def _from_table(kind: Any, table: Any, what: str) -> Any:
    checks.known(what, table, [entry.name for entry in dataclasses.fields(kind)])
    return kind(**table)
