"""`rlkit train` and `rlkit resume`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from rlkit import distributed
from rlkit.algos.schedules import Linear, Schedule
from rlkit.checkpoints import store
from rlkit.checkpoints.contents import Checkpoint
from rlkit.cli import flags
from rlkit.config import trust
from rlkit.config.run import RunConfig
from rlkit.config.tables import read_config, resolve
from rlkit.errors import UsageError, warn
from rlkit.runners.assembly import train_config
from rlkit.runners.run_paths import CONFIG, is_config_of_a_run
from rlkit.samplers.settings import Mode
from rlkit.settings import Count, Flag, Limit, Settings


@dataclass(frozen=True)
class CommandFlags(Settings):
    """The flags of `rlkit train` that config.toml does not record."""

    run_dir: Path | None = None
    """A folder that holds no run yet. Default: a fresh one under runs/."""
    preset: str | None = None
    """Tuned settings for a task, by name, such as cartpole. A config and flags override them."""
    config: Path | None = None
    """A TOML file of settings, such as a run's config.toml. Flags override it."""
    trust_code: Annotated[bool, Flag.ON_ONLY] = False
    """Let a run in --config or --init that you did not train here import the code that it names."""
    debug: Annotated[bool, Flag.ON_ONLY] = False
    """Run serially, with synchronous CUDA and no capture or time-out. Show whole tracebacks."""


@dataclass(frozen=True)
class TrainFlags(RunConfig, CommandFlags):
    """Train an agent, as in: rlkit train ppo --env Taxi-v4 --steps 3e5

    ALGO is ppo, a2c, dqn, r2d1, ddpg, td3, sac, or your subclass of one as module:Class.
    Each has settings of its own: rlkit train ALGO --help

    A SCHEDULE is a number, linear:START:END:STEPS, or a function of the steps as module:name.
    The word None unsets an optional setting.
    """


@dataclass(frozen=True)
class ResumeFlags(Settings):
    """Go on with a run from its latest sound checkpoint, with the settings in its config.toml."""

    run: Annotated[Path, Flag.POSITIONAL]
    """The run folder."""
    steps: Count | None = None
    """A new total. Like --more-steps, it replaces all of the run's own limits."""
    more_steps: Count | None = None
    """Steps to add to those of the checkpoint."""
    max_seconds: Limit | None = None
    """Stop after this much further training time."""
    device: str | None = None
    """Another device."""
    mode: Mode | None = None
    """Another mode."""
    workers: Count | None = None
    """Another number of workers."""
    address: str | None = None
    """Another Ray cluster."""
    trust_code: Annotated[bool, Flag.ON_ONLY] = False
    """Let a run that you did not train here import the code that it names."""


@dataclass(frozen=True)
class ResumeAlgoFlags(Settings):
    lr: Schedule | None = None
    """A new learning rate. A schedule counts from the run's first step."""


def train(args: Sequence[str]) -> None:
    named, args = (args[0], args[1:]) if args and not args[0].startswith("-") else (None, args)
    command, algorithm, base = _base_config(named, args)
    tables = {"agent": base.agent, "algo": base.algo}
    typed = flags.typed_values(TrainFlags, args, "train ALGO", base, tables)
    run = base.overridden({name: typed[name] for name in RunConfig.declared() if name in typed})
    if command.debug:
        # CUDA reads this as it starts, so it is set before anything asks for a device.
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        run = run.overridden({"mode": "serial", "timeout": math.inf, "algo": {"compile": False}})
    train_config(algorithm, run, command.run_dir, trust_code=command.trust_code)


def _base_config(algorithm: str | None, args: Sequence[str]) -> tuple[CommandFlags, str, RunConfig]:
    """The run before flags override it. Its algorithm and agent decide which further flags there are."""
    typed = flags.typed_values(TrainFlags, args, "train ALGO", skips_unknown=True)
    command = CommandFlags(**{name: typed[name] for name in CommandFlags.declared() if name in typed})
    if not command.config and {"-h", "--help"} & set(args):
        algorithm = algorithm or "ppo"
    choices = {name: typed.get(name) for name in ("preset", "agent_class", "steps")} | {
        "algorithm": algorithm
    }
    choices = {name: value for name, value in choices.items() if value}
    if not command.config:
        return command, *resolve(choices)
    # A file on its own is the user's input, as a script is. One in a run folder may have come with it.
    is_trusted = command.trust_code or not is_config_of_a_run(command.config)
    replaced = [key for key in trust.CODE_KEYS if key in typed and key != "agent_class"]
    return command, *read_config(command.config, choices, trust_code=is_trusted, replaced=replaced)


def resume(args: Sequence[str]) -> None:
    typed = flags.typed_values(ResumeFlags, args, "resume", tables={"algo": ResumeAlgoFlags()})
    lr, given = ResumeAlgoFlags(**typed.pop("algo")).lr, ResumeFlags(**typed)
    if not (given.run / CONFIG).is_file():
        raise UsageError(f"{given.run} has no {CONFIG}. Give a run folder.")
    replaced = ["address"] if given.address or given.mode not in (None, "ray") else []
    algorithm, run = read_config(given.run / CONFIG, trust_code=given.trust_code, replaced=replaced)
    run, total = run.without_unused(), _total_steps(given)
    if total is not None:
        run = replace(run, steps=total, iterations=None, max_seconds=None, target_return=None)
    if given.mode and given.mode != run.mode:
        run = replace(run, workers=None, inference=None, mode=given.mode).without_unused()
    changes = {name: typed[name] for name in ("device", "workers", "address") if typed.get(name)}
    run = replace(run, **changes, algo=run.algo if lr is None else replace(run.algo, lr=lr))
    run.refuse_all_unused()
    _check_schedule(run.algo.lr, total)
    for_now = {} if given.max_seconds is None else {"max_seconds": given.max_seconds}
    train_config(algorithm, run, given.run, resume=True, trust_code=given.trust_code, limits_for_now=for_now)


def _total_steps(given: ResumeFlags) -> int | None:
    if given.more_steps is None:
        return given.steps
    if given.steps is not None:
        raise UsageError("Give --steps (the total) or --more-steps (the addition), not both.")
    done: int = Checkpoint.read(given.run).meta["steps"] if store.listed(given.run / store.FOLDER) else 0
    return done + given.more_steps


def _check_schedule(lr: Schedule, total: int | None) -> None:
    """Say what the learning rate does once the run has outlived its schedule."""
    if not (total and isinstance(lr, Linear) and total > lr.steps):
        return
    if lr.end == 0:
        raise UsageError(
            f"The learning rate {lr} is 0 from step {lr.steps:,} on, so nothing would be learned after it. "
            f"Give another, such as --algo.lr {Linear(lr.start, 0, total)}"
        )
    distributed.join_ranks()
    if distributed.rank() == 0:
        warn(f"From step {lr.steps:,} on the learning rate stays at {lr.end:g}. --algo.lr sets another.")
