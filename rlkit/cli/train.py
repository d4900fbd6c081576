"""`rlkit train`."""

import argparse
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import tyro

from rlkit import checks
from rlkit.agents import ActorCriticAgent
from rlkit.algos import PPO, Linear
from rlkit.cli import flags
from rlkit.errors import UsageError
from rlkit.runners import Runner, checkpoints
from rlkit.runners.checkpoints import Checkpoint
from rlkit.runners.config import (
    RunConfig,
    RunnerSettings,
    parse_env_args,
    parse_tags,
    read_config,
    read_table,
)
from rlkit.runners.run_folder import check_unused
from rlkit.samplers import SAMPLERS, Sampler
from rlkit.system.devices import resolve_device

_ALGORITHMS = {PPO.name: PPO}
# At a constant rate, a rare state's best action keeps flipping, and a few final policies in a hundred
# walk in a circle. The rate ends above 0, so that a run can be extended.
_ANNEALED_LR = 4e-4, 4e-5


@dataclass(frozen=True)
class TrainFlags(RunConfig):
    """Train an agent, as in: rlkit train ppo --env Taxi-v4 --steps 3e5"""

    run_dir: Path | None = None
    """A folder that holds no run yet. Default: a fresh one under runs/."""
    config: Path | None = None
    """A TOML file of settings, such as a run's config.toml. Flags override it."""
    debug: tyro.conf.FlagCreatePairsOff[bool] = False
    """Run serially, with synchronous CUDA and no graphs, compiling or time-out. Show whole tracebacks."""


def main(args: Sequence[str]) -> None:
    algorithm, run = _parse(args)
    if run.debug:
        # CUDA reads this as it starts, so it is set before anything asks for a device.
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        agent, algo = replace(run.agent, cuda_graphs=False), replace(run.algo, compile=False)
        run = replace(run, mode="serial", timeout=math.inf, agent=agent, algo=algo)
    train(algorithm, run, run.run_dir)


def train(
    algorithm: str, run: RunConfig, run_dir: Path | None, resume: bool = False, **only_this_time: Any
) -> None:
    """`only_this_time` are limits that config.toml does not take up."""
    # What can be refused without the envs is refused first, since they may be slow to make.
    if (env := run.env) is None:
        raise UsageError("Say which env to train on, as in --env Taxi-v4.")
    limits = {name: getattr(run, name) for name in ("steps", "iterations", "max_seconds", "target_return")}
    if all(limit is None for limit in (limits | only_this_time).values()):
        raise UsageError(
            "Say how long to train, with --steps, --iterations, --max-seconds or --target-return."
        )
    if run_dir and not resume:
        check_unused(run_dir)
    if run.device != "auto":
        resolve_device(run.device)
    has_own_weights = resume and run_dir and checkpoints.listed(run_dir / checkpoints.FOLDER)
    init = Checkpoint.read(run.init) if run.init and not has_own_weights else None

    with _sampler(env, run) as sampler:
        settings = replace(run.agent, seed=sampler.seed) if run.agent.seed is None else run.agent
        if init and settings.hidden is None:
            settings = replace(settings, **{key: init.meta["agent"][key] for key in ("hidden", "activation")})
        agent = ActorCriticAgent(sampler.spec, device=run.device, **vars(settings))
        if init:
            init.load_into(agent, parse_tags(run.tags), run.ignore_tags)
        algo = _ALGORITHMS[algorithm](agent, **vars(run.algo))
        own = {field.name: getattr(run, field.name) for field in fields(RunnerSettings)}
        runner = Runner(sampler, agent, algo, run_dir, resume=resume, tags=parse_tags(run.tags), **own)
        if init:
            runner.config_entries |= {"init": str(init.path.absolute()), "ignore_tags": run.ignore_tags}
        runner.config_entries |= {name: limits[name] for name in only_this_time}
        runner.train(**limits | only_this_time)


def _parse(args: Sequence[str]) -> tuple[str, TrainFlags]:
    algorithm, args = (args[0], args[1:]) if args and not args[0].startswith("-") else (None, args)
    args, typed_env_args = flags.take_pairs(args, "--env-args")
    args, typed_tags = flags.take_pairs(args, "--tags")
    # The file gives the flags their defaults, so it is read before them.
    finder = argparse.ArgumentParser("rlkit train", add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    finder.add_argument("--algo.lr", dest="lr")
    found = finder.parse_known_args(args)[0]
    path = found.config
    named_in_file, base = read_config(path) if path else (None, RunConfig())
    algorithm = algorithm or named_in_file
    if algorithm:
        checks.known("algorithm", [str(algorithm)], _ALGORITHMS)
    run = flags.parse(
        TrainFlags,
        args,
        "rlkit train ALGO",
        default=TrainFlags(**vars(base)),
    )
    if not algorithm:
        raise UsageError("Name the algorithm first, as in: rlkit train ppo --env Taxi-v4 --steps 3e5")
    # What a file sets for its own mode is dropped when a flag changes the mode.
    for name, modes in (("workers", ("cpu", "gpu", "async")), ("inference", ("async",))):
        value = getattr(run, name)
        if value and run.mode not in modes and not (base.mode in modes and value == getattr(base, name)):
            raise UsageError(
                f"--{name} does nothing in {run.mode} mode. Add --mode {modes[0]}, or leave it out."
            )
    if run.steps and found.lr is None and not (path and "lr" in read_table(path).get("algo", {})):
        run = replace(run, algo=replace(run.algo, lr=Linear(*_ANNEALED_LR, run.steps)))
    file_env_args = base.env_args if base.env in (None, run.env) else ()
    return algorithm, replace(run, env_args=(*file_env_args, *typed_env_args), tags=(*base.tags, *typed_tags))


def _sampler(env: str, run: RunConfig) -> Sampler:
    options: dict[str, Any] = {
        name: getattr(run, name)
        for name in ("seed", "masks", "mask_key", "vectorized", "timeout", "restarts")
    }
    options["env_args"] = parse_env_args(run.env_args)
    if run.mode != "serial":
        options["workers"] = run.workers
    if run.mode == "async":
        by_device = {"auto": None, "cpu": "workers"}.get(run.device, "server")
        options["inference"] = run.inference or by_device
    return SAMPLERS[run.mode](env, run.n_envs, run.horizon, **options)
