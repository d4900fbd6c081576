"""`rlkit resume`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from rlkit import checks
from rlkit.algos.schedules import Linear, Schedule
from rlkit.cli import flags
from rlkit.errors import UsageError, warn
from rlkit.runners import checkpoints
from rlkit.runners.assembly import train_config
from rlkit.runners.checkpoints import Checkpoint
from rlkit.runners.config_tables import read_config
from rlkit.runners.run_folder import CONFIG
from rlkit.system import ranks


@dataclass(frozen=True)
class ResumeFlags:
    """Go on with a run from its latest sound checkpoint, with the settings in its config.toml."""

    run: tyro.conf.Positional[Path]
    """The run folder."""
    steps: int | None = None
    """A new total. Like --more-steps, it replaces all of the run's own limits."""
    more_steps: int | None = None
    """Steps to add to those of the checkpoint."""
    max_seconds: float | None = None
    """Stop after this much further training time."""
    lr: Annotated[Schedule | None, tyro.conf.arg(name="algo.lr")] = None
    """A new learning rate. A schedule counts from the run's first step."""
    device: str | None = None
    """Another device."""
    mode: Literal["serial", "cpu", "gpu", "async", "ray", "device"] | None = None
    """Another mode."""
    workers: int | None = None
    """Another number of workers."""
    address: str | None = None
    """Another Ray cluster."""
    trust_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let a run that you did not train here import the code that it names."""


def main(args: Sequence[str]) -> None:
    given = flags.parse(ResumeFlags, args, "rlkit resume", renamed={"lr": "algo.lr"})
    if not (given.run / CONFIG).is_file():
        raise UsageError(f"{given.run} has no {CONFIG}. Give a run folder.")
    if given.steps is not None and given.more_steps is not None:
        raise UsageError("Give --steps (the total) or --more-steps (the addition), not both.")
    replaced = ["address"] if given.address or given.mode not in (None, "ray") else []
    algorithm, run = read_config(given.run / CONFIG, trust_code=given.trust_code, replaced=replaced)
    run = run.without_unused()
    total = given.steps
    if given.more_steps is not None:
        has_checkpoint = checkpoints.listed(given.run / checkpoints.FOLDER)
        done = Checkpoint.read(given.run).meta["steps"] if has_checkpoint else 0
        total = done + checks.count("more_steps", given.more_steps)
    if total is not None:
        run = replace(run, steps=total, iterations=None, max_seconds=None, target_return=None)
    if given.mode not in (None, run.mode):
        run = replace(run, workers=None, inference=None, mode=given.mode).without_unused()
    changes: dict[str, Any] = {
        name: getattr(given, name) for name in ("device", "mode", "workers", "address")
    }
    run = replace(run, **{name: value for name, value in changes.items() if value is not None})
    if given.lr is not None:
        run = replace(run, algo=replace(run.algo, lr=given.lr))
    run.refuse_unused()
    lr = run.algo.lr
    if total and isinstance(lr, Linear) and lr.end == 0 and total > lr.steps:
        raise UsageError(
            f"The learning rate {lr} is 0 from step {lr.steps:,} on, so nothing would be learned after it. "
            f"Give another, such as --algo.lr {Linear(lr.start, 0, total)}"
        )
    ranks.join_ranks()
    if total and isinstance(lr, Linear) and total > lr.steps and not ranks.own():
        warn(f"From step {lr.steps:,} on the learning rate stays at {lr.end:g}. --algo.lr sets another.")
    for_now: dict[str, Any] = {} if given.max_seconds is None else {"max_seconds": given.max_seconds}
    train_config(algorithm, run, given.run, resume=True, trust_code=given.trust_code, **for_now)
