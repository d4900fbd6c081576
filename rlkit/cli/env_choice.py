"""The flags that say which policy plays, and on which env."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import tyro

from rlkit.cli import flags
from rlkit.errors import UsageError
from rlkit.runners.checkpoints import Checkpoint
from rlkit.runners.pairs import parse_env_args
from rlkit.system import trust, user_code


@dataclass(frozen=True, kw_only=True)
class EnvFlags:
    env: str | None = None
    """An env id, or a class or factory as module:name. Default: the one that the run trained on."""
    env_args: tuple[str, ...] = ()
    """Keywords for the env, each as KEY=VALUE. On the run's own env they add to those of the run."""
    preprocess: str | None = None
    """What wraps the env. Default: what the run trained with. The word none turns that off."""
    seed: int = 0
    """Episode i is reset with this seed plus i."""
    stochastic: bool = False
    """Sample a trained policy's actions, instead of taking the likeliest."""
    trust_code: bool = False
    """Let a run that you did not train here import the code that it names."""

    def options(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords for `evaluate`, given the config of a run."""
        env = self.env or config.get("env")
        if env is None:
            reason = (
                " This run has no name for it, as when it came from a script or a lambda." if config else ""
            )
            raise UsageError(f"Name the env with --env.{reason}")
        trust.require(
            config, self.trust_code, [key for key in ("env", "preprocess") if not getattr(self, key)]
        )
        is_own = env == config.get("env")
        return {
            "env": env,
            "env_args": parse_env_args([*(config["env_args"] if is_own else ()), *self.env_args]),
            "vectorized": is_own and config["vectorized"],
            "preprocess": self.preprocess or config.get("preprocess"),
            "seed": self.seed,
            "stochastic": self.stochastic,
        }


def load(name: str, trust_code: bool) -> tuple[Any, dict[str, Any]]:
    """The policy that a user has named, and its run's config if it has one."""
    if name == "random":
        return name, {}
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or Path(name).exists():
        checkpoint = Checkpoint.read(name)
        return checkpoint.policy(trust_code=trust_code), checkpoint.meta["config"]
    return user_code.resolve("policy", name), {}


Flags = TypeVar("Flags", bound=EnvFlags)


def parse(kind: type[Flags], args: Sequence[str], prog: str) -> Flags:
    args, env_args = flags.take_pairs(args, "--env-args")
    return replace(
        flags.parse(kind, args, prog, config=(tyro.conf.FlagCreatePairsOff,)), env_args=tuple(env_args)
    )
