"""The flags that choose a policy and the env that it plays on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from rlkit import user_code
from rlkit.checkpoints.contents import Checkpoint
from rlkit.config import trust
from rlkit.errors import UsageError
from rlkit.key_values import EnvArgs, parse_env_args
from rlkit.settings import Count, Flag, Seed, Settings


@dataclass(frozen=True, kw_only=True)
class EnvFlags(Settings):
    env: str | None = None
    """An env id, or a class or factory as module:name. Default: the one that the run trained on."""
    env_args: EnvArgs = field(default_factory=dict)
    """Keywords for the env. On the run's own env they add to those of the run."""
    preprocess: str | None = None
    """What wraps the env. Default: what the run trained with. The word none turns that off."""
    seed: Seed = 0
    """Episode i is reset with this seed plus i."""
    stochastic: Annotated[bool, Flag.ON_ONLY] = False
    """Sample a trained policy's actions, instead of taking the likeliest."""
    step_limit: Count | None = None
    """Cut an episode after this many steps. Default: far beyond those of training and the env's own limit."""
    trust_code: Annotated[bool, Flag.ON_ONLY] = False
    """Let a run that you did not train here import the code that it names."""

    def options(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns keyword arguments for `evaluate`, from these flags and a run's config."""
        env = self.env or config.get("env")
        if env is None:
            reason = (
                " This run has no name for it, as when it came from a script or a lambda." if config else ""
            )
            raise UsageError(f"Name the env with --env.{reason}")
        trust.require(
            config, self.trust_code, [key for key in ("env", "preprocess") if not getattr(self, key)]
        )
        is_training_env = env == config.get("env")
        return {
            "env": env,
            "env_args": {**parse_env_args(config["env_args"] if is_training_env else ()), **self.env_args},
            "vectorized": is_training_env and config["vectorized"],
            "preprocess": self.preprocess or config.get("preprocess"),
            "seed": self.seed,
            "stochastic": self.stochastic,
        }


def load(name: str, trust_code: bool) -> tuple[Any, dict[str, Any]]:
    """Returns the policy that the user named, and its run's config (empty if it has no run)."""
    if name == "random":
        return name, {}
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or Path(name).exists():
        checkpoint = Checkpoint.read(name)
        return checkpoint.policy(trust_code=trust_code), checkpoint.meta["config"]
    return user_code.resolve("policy", name), {}
