"""`rlkit train`."""

import argparse
import itertools
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import tyro

from rlkit.cli import flags
from rlkit.runners.assembly import train_config
from rlkit.runners.config import RunConfig
from rlkit.runners.config_tables import as_keywords, read_config, resolve
from rlkit.runners.run_folder import is_config_of_a_run
from rlkit.system import trust


@dataclass(frozen=True)
class TrainFlags(RunConfig):
    """Train an agent, as in: rlkit train ppo --env Taxi-v4 --steps 3e5

    ALGO is ppo, a2c, dqn, r2d1, ddpg, td3, sac, or your subclass of one as module:Class.
    Each has settings of its own: rlkit train ALGO --help
    """

    run_dir: Path | None = None
    """A folder that holds no run yet. Default: a fresh one under runs/."""
    preset: str | None = None
    """Tuned settings for a task, by name, such as cartpole. A config and flags override them."""
    config: Path | None = None
    """A TOML file of settings, such as a run's config.toml. Flags override it."""
    trust_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let a run in --config or --init that you did not train here import the code that it names."""
    debug: tyro.conf.FlagCreatePairsOff[bool] = False
    """Run serially, with synchronous CUDA and no capture or time-out. Show whole tracebacks."""


def main(args: Sequence[str]) -> None:
    algorithm, run = _parse(args)
    if run.debug:
        # CUDA reads this as it starts, so it is set before anything asks for a device.
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        algo = replace(run.algo, compile=False)
        run = replace(run, mode="serial", timeout=math.inf, algo=algo).without_unused(run)
    train_config(algorithm, run, run.run_dir, trust_code=run.trust_code)


def _with_switches(args: Sequence[str], settings: Any) -> list[str]:
    """tyro makes no pair of flags for a switch that has a third, automatic, state."""
    names = [field.name.replace("_", "-") for field in fields(settings) if field.type == bool | None]
    switches = {
        f"--algo.{'no-' * (not on)}{name}": f"--algo.{name}={on}" for name in names for on in (True, False)
    }
    return [
        arg if after in ("True", "False", "None") else switches.get(arg, arg)
        for arg, after in itertools.pairwise([*args, ""])
    ]


def _parse(args: Sequence[str]) -> tuple[str, TrainFlags]:
    named, args = (args[0], args[1:]) if args and not args[0].startswith("-") else (None, args)
    args, typed_env_args = flags.take_pairs(args, "--env-args")
    args, typed_tags = flags.take_pairs(args, "--tags")
    # These give the other flags their defaults, so they are read first.
    finder = argparse.ArgumentParser("rlkit train", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    finder.add_argument("--preset")
    finder.add_argument("--steps")
    for key in set(trust.CODE_KEYS) - {"algorithm"}:
        finder.add_argument(*{f"--{key}", f"--{key.replace('_', '-')}"}, dest=key)
    finder.add_argument("--trust-code", "--trust_code", action="store_true")
    finder.add_argument("-h", "--help", action="store_true")
    found = finder.parse_known_args(args)[0]
    typed = {"algorithm": named or (found.help and not found.config and "ppo"), "preset": found.preset}
    typed["agent_class"] = found.agent_class
    with suppress(ValueError):  # which the whole parse below explains
        typed["steps"] = found.steps and flags.whole_number(found.steps)
    typed = {key: value for key, value in typed.items() if value}
    if found.config:
        # A file on its own is the user's input, as a script is. One in a run folder may have come with it.
        is_trusted = found.trust_code or not is_config_of_a_run(found.config)
        replaced = [key for key in trust.CODE_KEYS if getattr(found, key, None)]
        algorithm, base = read_config(found.config, typed, trust_code=is_trusted, replaced=replaced)
    else:
        algorithm, base = resolve(typed)
    args = _with_switches(args, base.algo)
    kind = flags.with_tables(TrainFlags, agent=base.agent, algo=base.algo)
    run: TrainFlags = flags.parse(kind, args, "rlkit train ALGO", default=kind(**as_keywords(base)))
    run = run.without_unused(base)
    file_env_args = base.env_args if base.env in (None, run.env) else ()
    return algorithm, replace(run, env_args=(*file_env_args, *typed_env_args), tags=(*base.tags, *typed_tags))
