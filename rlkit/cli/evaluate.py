"""`rlkit eval`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlkit.cli import flags
from rlkit.errors import UsageError
from rlkit.evaluation import evaluate
from rlkit.runners.checkpoints import Checkpoint
from rlkit.runners.config import parse_env_args


@dataclass(frozen=True)
class EvalFlags:
    """Run a trained policy for whole episodes, with the env's masks."""

    run: tyro.conf.Positional[Path]
    """A run folder, for its latest checkpoint, or one checkpoint."""
    episodes: int = 100
    """How many episodes."""
    seed: int = 0
    """Episode i is reset with this seed plus i."""
    env: str | None = None
    """An env id. Default: the one that the run trained on."""
    env_args: tuple[str, ...] = ()
    """Keywords for the env, each as KEY=VALUE. On the run's own env they add to those of the run."""
    stochastic: bool = False
    """Sample actions, instead of taking the likeliest."""
    json: bool = False
    """Print one JSON object."""


def main(args: Sequence[str]) -> None:
    args, typed_env_args = flags.take_env_args(args)
    given = flags.parse(EvalFlags, args, "rlkit eval", config=(tyro.conf.FlagCreatePairsOff,))
    checkpoint = Checkpoint.read(given.run)
    policy, meta = checkpoint.policy(), checkpoint.meta
    env = given.env or meta["env"]
    if env is None:
        raise UsageError(f"The env of {given.run} came from Python code. Use --env, or rlkit.evaluate.")
    env_args = parse_env_args([*(meta["env_args"] if env == meta["env"] else ()), *typed_env_args])
    # What an env prints must not end up in the JSON.
    with redirect_stdout(sys.stderr if given.json else sys.stdout):
        result = evaluate(
            policy,
            env,
            given.episodes,
            seed=given.seed,
            env_args=env_args,
            vectorized=meta["vectorized"] and env == meta["env"],
            stochastic=given.stochastic,
        )
    if given.json:
        figures = {
            "episodes": given.episodes,
            "return_mean": result.return_mean,
            "return_std": result.return_std,
        }
        print(json.dumps({"env": env, "checkpoint": str(checkpoint.path), **figures, **vars(result)}))
    else:
        print(
            f"{env}, {given.episodes} episodes: mean return {result.return_mean:.2f} "
            f"(std {result.return_std:.2f}, least {min(result.returns):.2f}, most {max(result.returns):.2f})"
        )
