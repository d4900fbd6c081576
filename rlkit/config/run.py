"""A whole run's settings, which are the flags of `rlkit train` and the keys of config.toml."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self, TypeVar

import tomli_w

from rlkit import checks
from rlkit.adapters.source import EnvLike
from rlkit.agents.settings import NetworkSettings
from rlkit.algos import AlgoSettings
from rlkit.errors import UsageError
from rlkit.key_values import EnvArgs, Tags
from rlkit.samplers.settings import SamplerSettings
from rlkit.settings import AUTO, Count, CountOrZero, Finite, Flag, Limit, OnlyIf, Settings

S = TypeVar("S", bound=Settings)

LEAGUE = "league"

_IN_A_LEAGUE = OnlyIf(lambda run: run.opponent == LEAGUE, "without a league. Set opponent to league")
EVAL_EPISODES, EVAL_GAMES = 20, 100

_WITH_EVALUATION = OnlyIf(
    lambda run: (
        run.eval_every_steps
        or run.eval_env
        or run.eval_env_args
        or run.eval_opponent
        or run.opponent == LEAGUE
    ),
    "without evaluations. Set eval_every_steps",
)
# Every run without evaluations records EVAL_EPISODES too.
_IF_OTHER_EPISODES = _WITH_EVALUATION._replace(
    applies=lambda run: _WITH_EVALUATION.applies(run) or run.eval_episodes == EVAL_EPISODES
)


def checked_stages(name: str, stages: Any) -> tuple[dict[str, Any], ...]:
    example = '{"env_args": {"size": 4}, "steps": 10_000}'
    if not isinstance(stages, list | tuple) or not all(isinstance(stage, Mapping) for stage in stages):
        raise UsageError(f"{name} must be a list of tables such as {example}, not {stages!r}")
    checked = []
    for number, given in enumerate(stages, 1):
        stage = {key.replace("-", "_"): value for key, value in given.items()}
        checks.known("key of a stage", stage, ("env_args", "steps", "success_rate"))
        if not isinstance(stage.get("env_args"), Mapping) or len(stage) < 2:
            raise UsageError(f"Stage {number} needs env_args, and steps or success_rate, as in {example}.")
        for key, check in (("steps", checks.count), ("success_rate", checks.fraction)):
            stage |= {key: check(f"{key} of stage {number}", stage[key])} if key in stage else {}
        try:
            tomli_w.dumps(stage)
        except TypeError as error:
            raise UsageError(f"The env_args of stage {number} must fit in config.toml: {error}") from None
        checked.append(stage)
    return tuple(checked)


@dataclass(frozen=True)
class Limits(Settings):
    section = "when to stop"

    steps: Count | None = None
    """Env steps in all. The run ends with the first batch that reaches them."""
    iterations: Count | None = None
    """Stop after this many batches."""
    max_seconds: Limit | None = None
    """Stop after this much training time."""
    target_return: Finite | None = None
    """Stop once the mean return reaches this: in evaluation if there is any, else over 100 episodes."""


@dataclass(frozen=True)
class GameSettings(Settings):
    section = "games"

    opponent: EnvLike | None = None
    """Who plays the other seats: self, league, random, a run, or module:function. Default: self, or random
    if seats leaves some out."""
    eval_opponent: EnvLike | None = None
    """Whom evaluations play. It turns them on. Default: a fixed opponent of training; else
    random, unless the seats are a team."""
    league_size: Annotated[Count, _IN_A_LEAGUE] = 8
    """The most past policies in the league."""
    league_every_steps: Annotated[Count | None, _IN_A_LEAGUE] = None
    """Add the policy to the league at each multiple of this many steps. Default: every 5 batches."""


@dataclass(frozen=True)
class RunnerSettings(GameSettings):
    section = "checkpoints, evaluation and logs"

    checkpoint_every_seconds: Limit = 60.0
    """Training time between checkpoints. There is always one at the end."""
    checkpoint_every_steps: Count | None = None
    """Also save at each multiple of this many steps."""
    checkpoint_every_iterations: Count | None = None
    """Also save after each this many batches."""
    keep_checkpoints: Count = 3
    """How many of the latest to keep. The best is kept too."""
    eval_every_steps: Count | None = None
    """Evaluate the greedy policy at each multiple of this many steps. Default: never, or with eval_env,
    eval_env_args or eval_opponent every 10 batches, and at least 10,000 steps apart."""
    eval_env: EnvLike | None = None
    """Evaluate on this env, whose score then picks the best checkpoint. Default: the training env."""
    eval_env_args: EnvArgs = field(default_factory=dict)
    """Keywords for the evaluation's env. Without eval_env, they override env_args."""
    eval_episodes: Annotated[Count, _IF_OTHER_EPISODES] = AUTO
    """Episodes in each such evaluation. Default: 20, or 100 games against an eval_opponent."""
    eval_workers: Annotated[CountOrZero, _WITH_EVALUATION] = 0
    """Processes for each such evaluation."""
    eval_step_limit: Count | None = None
    """Cut an evaluated episode after this many steps, in rlkit eval too. Default: far beyond training's."""
    eval_n_envs: Count | None = None
    """Envs that an evaluation plays side by side, in rlkit eval too. Default: up to 64, if that is faster."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info, such as success, whose means are logged."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run folder."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    mlflow: str | None = None
    """Also log to this MLflow experiment."""
    stages: Annotated[tuple[dict[str, Any], ...], checked_stages, Flag.HIDDEN] = ()
    """Those of a `Curriculum`."""


@dataclass(frozen=True)
class AgentCode(Settings):
    """The user's own parts of an agent, by name."""

    section = "your own code"

    agent_class: str | None = None
    """Your subclass of the algorithm's agent, as module:Class."""
    encoder: str | None = None
    """Your function or class that makes an encoder from the env's spec, as module:name."""
    model: str | None = None
    """Likewise for the whole network of PPO or A2C."""


@dataclass(frozen=True)
class StartSettings(Settings):
    section = "device and first weights"

    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto takes a GPU for images, for large models and in device mode."""
    init: Annotated[str, checks.path] | None = None
    """A run or checkpoint to take the first weights from."""
    tags: Tags = field(default_factory=dict)
    """Your own versions, such as reward_version=2, which checkpoints record and check."""
    ignore_tags: Annotated[tuple[str, ...], OnlyIf(lambda run: run.init, "without init. Give that")] = ()
    """Tags that may differ from those of --init."""


@dataclass(frozen=True)
class EnvName(Settings):
    section = "environment"

    env: str | None = None
    """An id that gymnasium.make takes, such as Taxi-v4 or mine:MyEnv-v0, or a class or factory: mine:make."""


@dataclass(frozen=True)
class RunConfig(AgentCode, RunnerSettings, StartSettings, SamplerSettings, EnvName, Limits):
    """`algo` holds the algorithm's `Settings`, and `agent` those of its agent."""

    agent: Annotated[NetworkSettings, Flag.HIDDEN] = AUTO
    algo: Annotated[AlgoSettings, Flag.HIDDEN] = AUTO

    def overridden(self, changes: Mapping[str, Any]) -> Self:
        """With the changes that flags make, given in the form of a config file.

        Tags add to the present ones, and so do env args unless the env changes. Turning a feature off also
        drops what was set here for that feature.
        """
        tables = {name: replace(getattr(self, name), **changes.get(name, {})) for name in ("agent", "algo")}
        run = replace(self, **{"env_args": {}, **changes, **tables})
        kept_args = self.env_args if self.env in (None, run.env) else {}
        run = replace(run, env_args={**kept_args, **run.env_args}, tags={**self.tags, **run.tags})
        return run.without_unused(self)

    def refuse_all_unused(self) -> None:
        for part in (self, self.agent, self.algo):
            part.refuse_unused()

    def without_unused(self, base: "RunConfig | None" = None) -> Self:
        """With the settings that do nothing here back at their defaults.

        Given the `base` that this was changed from, only those whose values came from it and had an effect
        there. The rest are the user's own mistakes, and stay to be refused.
        """
        agent = _without_unused(self.agent, base and base.agent)
        algo = _without_unused(self.algo, base and base.algo)
        return replace(_without_unused(self, base), agent=agent, algo=algo)


def _without_unused(settings: S, base: Settings | None) -> S:
    names = list(settings.unused())
    if base:
        used = {name: value for name, value in base.as_dict().items() if name not in base.unused()}
        names = [name for name in names if name in used and used[name] == getattr(settings, name)]
    return settings.with_defaults(names)
