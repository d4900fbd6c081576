"""A run's settings: one dataclass is the flags of `rlkit train`, their help, and config.toml."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import tyro

from rlkit import checks, unused
from rlkit.runners.curriculum import checked_stages
from rlkit.runners.pairs import parse_env_args, parse_tags
from rlkit.samplers import SAMPLERS

_OF_SOME_MODES = {
    "workers": ("cpu", "gpu", "async", "ray"),
    "inference": ("async",),
    "address": ("ray",),
    "overlap": ("ray", "device"),
}


@dataclass(frozen=True)
class RunnerSettings:
    checkpoint_every_seconds: float = 60.0
    """Training time between checkpoints. There is always one at the end."""
    checkpoint_every_steps: int | None = None
    """Also save at each multiple of this many steps."""
    checkpoint_every_iterations: int | None = None
    """Also save after each this many batches."""
    keep_checkpoints: int = 3
    """How many of the latest to keep. The best is kept too."""
    eval_every_steps: int | None = None
    """Evaluate the greedy policy at each multiple of this many steps."""
    eval_episodes: int = 20
    """Episodes in each such evaluation."""
    eval_workers: int = 0
    """Processes for each such evaluation."""
    eval_step_limit: int | None = None
    """Cut an evaluated episode after this many steps, in rlkit eval too. Default: far beyond training's."""
    eval_n_envs: int | None = None
    """Envs that an evaluation plays side by side, in rlkit eval too. Default: up to 64, as it pays."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info, such as success, whose means are logged."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run folder."""
    stages: tyro.conf.Suppress[tuple[Any, ...]] = ()
    """A `Curriculum`."""

    def __post_init__(self) -> None:
        counts = "checkpoint_every_steps", "checkpoint_every_iterations", "keep_checkpoints"
        checks.fields(
            self, checks.count, *counts, "eval_every_steps", "eval_episodes", "eval_step_limit", "eval_n_envs"
        )
        checks.fields(self, checks.count_or_zero, "eval_workers")
        checks.fields(self, checks.limit, "checkpoint_every_seconds")
        checks.fields(self, checks.texts, "info_keys")
        checks.fields(self, checks.flag, "tensorboard")
        checks.fields(self, checked_stages, "stages")

    def unused(self) -> dict[str, str]:
        names = "eval_episodes", "eval_workers"
        return unused.unless(self.eval_every_steps, "without evaluations. Set eval_every_steps", *names)


@dataclass(frozen=True)
class AgentCode:
    """The user's own parts of an agent, by name."""

    agent_class: str | None = None
    """Your subclass of the algorithm's agent, as module:Class."""
    encoder: str | None = None
    """Your function or class that makes an encoder from the env's spec, as module:name."""
    model: str | None = None
    """Likewise for the whole network of PPO or A2C."""


@dataclass(frozen=True)
class _Basics:
    env: str | None = None
    """An id that gymnasium.make takes, such as Taxi-v4 or mine:MyEnv-v0, or a class or factory: mine:make."""
    env_args: tuple[str, ...] = ()
    """Keywords for the env, each as KEY=VALUE."""
    preprocess: str | None = None
    """atari, car-racing, or a module:function that wraps each env."""
    steps: int | None = None
    """Env steps in all. The run ends with the first batch that reaches them."""
    iterations: int | None = None
    """Stop after this many batches."""
    max_seconds: float | None = None
    """Stop after this much training time."""
    target_return: float | None = None
    """Stop once the mean return reaches this: in evaluation if there is any, else over 100 episodes."""
    seed: int | None = None
    """Seed of the whole run. Default: drawn, and recorded."""
    mode: Literal["serial", "cpu", "gpu", "async", "ray", "device"] = "serial"
    """serial: all in this process. cpu: workers step and act. gpu: workers step and a server acts.
    async: sampling goes on while the algo learns. ray: Ray actors step and act.
    device: a vector env in torch, with all of training on its device."""
    workers: int | None = None
    """Worker processes. Default: the usable cores, less those for a server and an async learner."""
    inference: Literal["server", "workers"] | None = None
    """Who acts in async mode. Default: a server if the device may be a GPU."""
    address: str | None = None
    """The cluster to join in ray mode. Default: a local Ray."""
    overlap: bool = False
    """In ray or device mode, go on sampling while the algo learns."""
    n_envs: int = 8
    """Envs that are stepped side by side."""
    horizon: int = 128
    """Rows of each env in a batch."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto takes a GPU for images, for large models and in device mode."""
    masks: bool = True
    """Apply the env's action masks."""
    mask_key: str | None = None
    """The mask's key in the observation or info, if it is not action_mask."""
    duration_key: str | None = None
    """The key of info with each step's duration, if the env's metadata does not name it."""
    vectorized: bool = False
    """Use the id's own vector env, as CartPole-v1 and the ALE games have."""
    timeout: float = 300.0
    """Seconds that one call of an env may take before it counts as stuck."""
    restarts: int = 0
    """How many times a failed env or worker is made anew, before a failure ends the run."""
    init: str | None = None
    """A run or checkpoint to take the first weights from."""
    ignore_tags: tuple[str, ...] = ()
    """Tags that may differ from those of --init."""
    tags: tuple[str, ...] = ()
    """Your own versions to record and check, each as KEY=VALUE."""


@dataclass(frozen=True)
class RunConfig(RunnerSettings, AgentCode, _Basics):
    """`algo` is the algorithm's `Settings`, and `agent` those of its agent."""

    agent: Any = None
    algo: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for check, names in (
            (checks.text, ("env", "device", "mask_key", "init", "preprocess", "duration_key", "address")),
            (checks.text, checks.field_names(AgentCode)),
            (checks.texts, ("ignore_tags", "tags")),
            (checks.finite, ("target_return",)),
            (checks.count_or_zero, ("restarts",)),
            (checks.count, ("steps", "iterations", "workers", "n_envs", "horizon")),
            (checks.limit, ("max_seconds", "timeout")),
            (checks.seed, ("seed",)),
            (checks.flag, ("masks", "vectorized", "overlap")),
        ):
            checks.fields(self, check, *names)
        checks.choice("mode", self.mode, SAMPLERS)
        parse_env_args(self.env_args)
        parse_tags(self.tags)

    def unused(self) -> dict[str, str]:
        found = super().unused() | unused.unless(self.init, "without init. Give that", "ignore_tags")
        found |= unused.unless(self.masks, "with masks off. Turn them on", "mask_key")
        for name, modes in _OF_SOME_MODES.items():
            reason = f"in {self.mode} mode. Choose the mode {modes[0]} (--mode {modes[0]})"
            found |= unused.unless(self.mode in modes, reason, name)
        return found

    def refuse_unused(self) -> None:
        for part in (self, self.agent, self.algo):
            unused.refuse(part, part.unused())

    def without_unused(self, *others: "RunConfig") -> Self:
        """Less the settings that do nothing here, or of those only what one of `others` has and uses.

        So a flag that turns a feature off also drops what a file or preset had set for that feature.
        """

        def cleaned(part: Any, theirs: list[Any]) -> Any:
            def is_inherited(name: str) -> bool:
                value = getattr(part, name)
                return any(
                    name not in each.unused() and getattr(each, name, None) == value for each in theirs
                )

            return unused.at_defaults(
                part, [name for name in part.unused() if not others or is_inherited(name)]
            )

        parts = {
            name: cleaned(getattr(self, name), [getattr(o, name) for o in others])
            for name in ("agent", "algo")
        }
        return replace(cleaned(self, list(others)), **parts)  # type: ignore[no-any-return]
