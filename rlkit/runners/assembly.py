"""Builds a run's sampler, agent, algo and runner from its settings."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlkit import checks, distributed, seeding, user_code
from rlkit.adapters.registry import importable_name
from rlkit.adapters.source import EnvLike
from rlkit.agents import NetworkAgent
from rlkit.checkpoints import contents, store
from rlkit.checkpoints.contents import Checkpoint
from rlkit.checkpoints.migrations import as_trained
from rlkit.config import classes, trust
from rlkit.config.run import Limits, RunConfig, RunnerSettings
from rlkit.config.tables import flat_settings, merged, resolve
from rlkit.errors import UsageError
from rlkit.runners.callbacks import Callback
from rlkit.runners.loggers import Logger
from rlkit.runners.recording import still_applying
from rlkit.runners.run_paths import check_unused, recorded_settings
from rlkit.runners.runner import Runner
from rlkit.samplers import SAMPLERS, Sampler
from rlkit.samplers.settings import SamplerSettings
from rlkit.settings import Settings, made_without_unused
from rlkit.system.devices import resolve_device
from rlkit.system.files import PathLike


def train(
    algorithm: str | type,
    run_dir: PathLike | None = None,
    *,
    resume: bool = False,
    callbacks: Sequence[Callback] | None = None,
    loggers: Sequence[Logger] = (),
    quiet: bool = False,
    trust_code: bool = False,
    **settings: object,
) -> Path:
    """The Python equivalent of `rlkit train`. Returns the run folder.

    Args:
        algorithm: a name such as "ppo", or your subclass of an algorithm.
        run_dir: a folder that holds no run yet. Default: a fresh one under runs/.
        resume: continue the run in `run_dir`, with its own settings unless you give others. Pass again what
            no file can hold, such as callbacks or a notebook's env class.
        callbacks: as for `Runner`.
        loggers: as for `Runner`.
        quiet: print nothing.
        trust_code: let a run that you did not train on this machine import the code that it names.
        settings: the keys of config.toml, as in `train("ppo", preset="cartpole", algo={"lr": 1e-3})`. A class
            or function may be passed in place of its name.
    """
    table = {key: _as_name(key, value) for key, value in (settings | {"algorithm": algorithm}).items()}
    env = table.get("env")
    if callable(env):
        table["env"] = user_code.name_of(env)
    trust_code, recorded = checks.flag("trust_code", trust_code), {}
    if checks.flag("resume", resume):
        given = [*flat_settings(merged(table)), *["callbacks"] * (callbacks is not None)]
        recorded = still_applying(_recorded_beneath(run_dir, given, trust_code), table)
    return train_config(
        *resolve(recorded, table),
        run_dir,
        resume,
        trust_code=trust_code,
        env=env if callable(env) else None,
        callbacks=() if callbacks is None else callbacks,
        loggers=loggers,
        quiet=quiet,
    )


def _as_name(key: str, value: object) -> object:
    """An env or a preprocessing that cannot be imported stays as it is. Workers get it pickled."""
    if key not in trust.CODE_KEYS or not callable(value) or isinstance(value, NetworkAgent):
        return value
    if user_code.is_importable(value):
        return importable_name(value) if key in trust.ENV_KEYS else user_code.name_of(value)
    if key in (*trust.ENV_KEYS, *trust.OPPONENT_KEYS, "preprocess"):
        return value
    if not user_code.is_named(value):
        raise UsageError(
            f"rlkit.train takes {key} by name, and {value!r:.100} has none. Define it at the top level of a "
            "module, script or notebook, or build the parts yourself and use rlkit.Runner."
        )
    return user_code.name_of(value)


def _recorded_beneath(
    run_dir: PathLike | None, given: Collection[str], trust_code: bool
) -> dict[str, object]:
    """Returns a run's own config, without what the caller gives again."""
    if not (recorded := recorded_settings(run_dir) if run_dir else {}):
        raise UsageError(f"There is no run to resume in {run_dir}. Give the folder that has its config.toml.")
    if missing := [part for part in recorded.pop("python_only", ()) if part not in given]:
        raise UsageError(f"This run's {' and '.join(missing)} came from Python code. Pass that again.")
    trust.require_for_training(merged(recorded), trust_code, given)
    is_limited = any(name in given for name in Limits.declared())
    return {key: value for key, value in recorded.items() if not (is_limited and key in Limits.declared())}


def train_config(
    algorithm: str,
    run: RunConfig,
    run_dir: PathLike | None,
    resume: bool = False,
    *,
    trust_code: bool = False,
    afterwards: Callable[[Runner], object] = bool,
    limits_for_now: Mapping[str, float] | None = None,
    **options: Any,
) -> Path:
    """Train with resolved settings, and return the run folder.

    `limits_for_now` apply to this call only and are not written to config.toml. `afterwards` is called with
    the runner after training, while the envs are still open. `options` go to `assembled`.
    """
    limits = run.as_dict(only=Limits)
    overrides: dict[str, Any] = dict(limits_for_now or {})
    if run.env and all(limit is None for limit in (limits | overrides).values()):
        raise UsageError(
            "Say how long to train, with --steps, --iterations, --max-seconds or --target-return."
        )
    distributed.join_ranks()
    with assembled(algorithm, run, run_dir, resume, trust_code, **options) as runner:
        runner.config_entries |= {name: limits[name] for name in overrides}
        runner.train(**limits | overrides)
        afterwards(runner)
    assert runner.run_dir
    return runner.run_dir


@contextmanager
def assembled(
    algorithm: str,
    run: RunConfig,
    run_dir: PathLike | None,
    resume: bool = False,
    trust_code: bool = False,
    env: EnvLike | None = None,
    **runner_options: Any,
) -> Iterator[Runner]:
    """Yields a runner that is ready to train. Its sampler is closed when the block ends.

    `env` is the factory that `run.env` stands for, if it cannot be imported by that name.
    """
    # Run the checks that need no env first, because envs may be slow to create.
    if (env := env or run.env) is None:
        raise UsageError("Say which env to train on, as in --env Taxi-v4.")
    # A resumed run drops settings that have no effect instead of rejecting them.
    run = run.without_unused() if resume else run
    run.refuse_all_unused()
    if run_dir and not resume:
        check_unused(run_dir)
    if distributed.world_size() > 1 and run.device.startswith("cuda:"):
        run = replace(run, device="cuda")  # each rank picks its own GPU
    if run.device != "auto":
        resolve_device(run.device)
    has_checkpoint = resume and run_dir and store.listed(Path(run_dir, store.FOLDER))
    init = Checkpoint.read(run.init) if run.init and not has_checkpoint else None
    origin_meta = init.meta if init else None
    if run_dir and has_checkpoint:
        with warnings.catch_warnings(action="ignore"):  # resuming itself reports any damage
            meta = Checkpoint.read(run_dir).meta
        # A sweep resumes from its TOML file, which lacks the settings that the run inherited from `init`.
        run, origin_meta = as_trained(run, meta), meta if run.init else None

    algo_class = classes.algorithm_class(algorithm)
    if origin_meta:
        run = replace(run, **classes.inherited_code(origin_meta, algo_class, run, trust_code))  # type: ignore[arg-type]
    agent_class, settings = classes.agent_class(algo_class, run.agent_class), run.agent.as_dict()
    maker = classes.agent_maker(agent_class, run)
    inherited = _inherited_settings(origin_meta, agent_class, run.agent) if origin_meta else {}
    with _make_sampler(env, run) as sampler:
        settings["seed"] = sampler.seed if settings["seed"] is None else settings["seed"]
        make_agent = partial(maker, sampler.spec, device=getattr(sampler, "device", run.device))
        if resume:
            agent = made_without_unused(make_agent, settings | inherited)
        else:
            agent = made_without_unused(partial(make_agent, **settings), inherited)
        if init:
            init.load_into(agent, run.tags, run.ignore_tags)
        make_algo, settings = partial(classes.made, algo_class, agent), run.algo.as_dict()
        algo = made_without_unused(make_algo, settings) if resume else make_algo(**settings)
        runner_settings = run.as_dict(only=RunnerSettings) | runner_options
        runner_settings["trust_code"] = trust_code
        runner = Runner(sampler, agent, algo, run_dir, resume=resume, tags=run.tags, **runner_settings)
        if init:
            runner.config_entries |= {"init": str(init.path.absolute()), "ignore_tags": run.ignore_tags}
        yield runner


def _inherited_settings(
    meta: Mapping[str, Any], agent_class: type[NetworkAgent], agent_settings: Settings
) -> dict[str, object]:
    """Returns the checkpoint's architecture settings, except those that the user set to a non-default."""
    if meta["agent_kind"] != agent_class.kind:
        return {}
    defaults, names = type(agent_settings)(), agent_class.Settings.declared()
    return {
        key: value
        for key, value in contents.architecture(meta).items()
        if key in names and getattr(agent_settings, key, None) == getattr(defaults, key, None)
    }


def _make_sampler(env: EnvLike, run: RunConfig) -> Sampler:
    settings = run.as_dict(only=SamplerSettings)
    settings["seed"] = distributed.broadcast(seeding.resolve_seed(run.seed))
    if run.mode == "device":
        settings["device"] = run.device
    if run.mode == "async" and not run.inference:
        settings["inference"] = {"auto": None, "cpu": "workers"}.get(run.device, "server")
    return SAMPLERS[run.mode](env, **settings)
