"""`rlkit train`."""

import argparse
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from rlkit.cli import flags
from rlkit.errors import UsageError
from rlkit.runners.assembly import train_config
from rlkit.runners.config import RunConfig
from rlkit.runners.config_tables import as_keywords, read_config, resolve

_OF_SOME_MODES = {
    "workers": ("cpu", "gpu", "async", "ray"),
    "inference": ("async",),
    "address": ("ray",),
    "overlap": ("ray",),
}


@dataclass(frozen=True)
class TrainFlags(RunConfig):
    """Train an agent, as in: rlkit train ppo --env Taxi-v4 --steps 3e5

    ALGO is ppo, a2c, dqn, r2d1, ddpg, td3 or sac. Each has settings of its own: rlkit train ALGO --help
    """

    run_dir: Path | None = None
    """A folder that holds no run yet. Default: a fresh one under runs/."""
    preset: str | None = None
    """Tuned settings for a task, by name, such as cartpole. A config and flags override them."""
    config: Path | None = None
    """A TOML file of settings, such as a run's config.toml. Flags override it."""
    debug: tyro.conf.FlagCreatePairsOff[bool] = False
    """Run serially, with synchronous CUDA and no graphs, compiling or time-out. Show whole tracebacks."""


def main(args: Sequence[str]) -> None:
    algorithm, run = _parse(args)
    if run.debug:
        # CUDA reads this as it starts, so it is set before anything asks for a device.
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        agent, algo = _turned_off(run.agent, "cuda_graphs"), _turned_off(run.algo, "compile")
        run = replace(run, mode="serial", timeout=math.inf, agent=agent, algo=algo)
    train_config(algorithm, run, run.run_dir)


def _turned_off(settings: Any, name: str) -> Any:
    return replace(settings, **{name: False}) if hasattr(settings, name) else settings


def _parse(args: Sequence[str]) -> tuple[str, TrainFlags]:
    named, args = (args[0], args[1:]) if args and not args[0].startswith("-") else (None, args)
    args, typed_env_args = flags.take_pairs(args, "--env-args")
    args, typed_tags = flags.take_pairs(args, "--tags")
    # These give the other flags their defaults, so they are read first.
    finder = argparse.ArgumentParser("rlkit train", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    finder.add_argument("--preset")
    finder.add_argument("--steps")
    finder.add_argument("-h", "--help", action="store_true")
    found = finder.parse_known_args(args)[0]
    typed = {"algorithm": named or (found.help and not found.config and "ppo"), "preset": found.preset}
    with suppress(ValueError):  # which the whole parse below explains
        typed["steps"] = found.steps and flags.whole_number(found.steps)
    typed = {key: value for key, value in typed.items() if value}
    algorithm, base = read_config(found.config, typed) if found.config else resolve(typed)
    parts = [
        (name, type(part), field(default=part)) for name, part in (("agent", base.agent), ("algo", base.algo))
    ]
    kind: Any = make_dataclass(
        "Flags", parts, bases=(TrainFlags,), frozen=True, namespace={"__doc__": TrainFlags.__doc__}
    )
    run: TrainFlags = flags.parse(kind, args, "rlkit train ALGO", default=kind(**as_keywords(base)))
    # What a file sets for its own mode is dropped when a flag changes the mode.
    for name, modes in _OF_SOME_MODES.items():
        value = getattr(run, name)
        if value and run.mode not in modes and not (base.mode in modes and value == getattr(base, name)):
            raise UsageError(
                f"--{name} does nothing in {run.mode} mode. Add --mode {modes[0]}, or leave it out."
            )
    file_env_args = base.env_args if base.env in (None, run.env) else ()
    return algorithm, replace(run, env_args=(*file_env_args, *typed_env_args), tags=(*base.tags, *typed_tags))
