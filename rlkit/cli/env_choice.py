"""The flags that choose a policy and the env that it plays on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from rlkit.adapters.matches import SELF
from rlkit.checkpoints.players import load_player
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

    def shared_options(self, configs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the `options` that several players agree on. One that is no run has an empty config."""
        options, *others = map(self.options, [config for config in configs if config] or [{}])
        if any(other != options for other in others):
            raise UsageError(
                "These runs trained on different envs or env args. Settle them with --env and --env-args."
            )
        return options


@dataclass(frozen=True, kw_only=True)
class MatchFlags(EnvFlags):
    opponent: str | None = None
    """In a game, who plays the other seats: a run, module:function, random, or self for a team. Default:
    the run's fixed opponent; else random, unless the seats are a team."""
    seats: tuple[str, ...] = ()
    """In a game, the agents that the policy plays. Default: those that it trained for, or each in turn."""

    def game_options(self, *configs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keywords of `evaluate` for a game, which are None for any other env."""
        names = self.game_names(*configs)
        return names | {"opponent": load_player(names["opponent"], self.trust_code, [SELF])[0]}

    def game_names(self, *configs: Mapping[str, Any]) -> dict[str, Any]:
        """Like `game_options`, with the opponent by name. Several runs must agree on both."""
        names, *others = map(self._names_for, configs)
        if any(other != names for other in others):
            raise UsageError(
                "These runs had different opponents or seats. Settle them with --opponent and --seats."
            )
        return names

    def _names_for(self, config: Mapping[str, Any]) -> dict[str, Any]:
        own = config if self.env in (None, config.get("env")) else {}
        key = "eval_opponent" if "eval_opponent" in {*own, *own.get("python_only", ())} else "opponent"
        if not self.opponent:
            trust.require(own, self.trust_code, [key])
            if key in own.get("python_only", ()):
                raise UsageError("This run's opponent came from Python code. Name one with --opponent.")
        return {"opponent": self.opponent or own.get(key), "seats": self.seats or own.get("seats") or None}
