"""One checkpoint: what it records of its agent, and taking a policy or weights from it."""

import copy
import platform
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy
import torch

from rlkit import checks
from rlkit.adapters import EnvSpec
from rlkit.adapters.spec import Unavailable, tag_difference
from rlkit.agents import NetworkAgent, OwnModule
from rlkit.agents.settings import FREE_TO_CHANGE
from rlkit.checkpoints import file_format
from rlkit.checkpoints.migrations import migrate
from rlkit.checkpoints.store import (
    candidates,
)
from rlkit.config import classes, trust
from rlkit.errors import DamagedCheckpoint, UsageError, warn
from rlkit.evaluation import Policy
from rlkit.system.files import PathLike
from rlkit.version import __version__


def describe_agent(agent: NetworkAgent) -> dict[str, Any]:
    """The part of a checkpoint's meta that its agent is built again from."""
    return {
        "versions": versions(),
        "agent_kind": agent.kind,
        "agent_class": classes.own_class(agent),
        "agent_arguments": agent.arguments if classes.own_class(agent) else None,
        "agent_modules": classes.module_names(agent),
        "agent": asdict(agent.settings),
        "preprocess": asdict(named) if isinstance(named := agent.spec.preprocess, Unavailable) else named,
        "own_module": agent.own_module,
        "spec": agent.spec.to_json(),
    }


def note_as_own(meta: Mapping[str, Any]) -> None:
    """Let the user open this checkpoint without --trust-code."""
    names = {key: meta[key] for key in ("agent_class", "preprocess")} | classes.recorded_modules(meta)
    trust.note_own(meta["config"] | names, names)


def architecture(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's settings that its weights depend on."""
    saved = meta["agent"].items()
    return {key: tuple(v) if isinstance(v, list) else v for key, v in saved if key not in FREE_TO_CHANGE}


def versions() -> dict[str, str]:
    libraries = {library.__name__: str(library.__version__) for library in (torch, gymnasium, numpy)}
    return {"rlkit": __version__, "python": platform.python_version(), **libraries}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    meta: dict[str, Any]
    state: dict[str, Any]

    @classmethod
    def read(cls, run: PathLike, whole: bool = False) -> "Checkpoint":
        """The checkpoint that the path names, a run's latest, or with RUN/best its best.

        Where there is a choice, a damaged one is reported and the next is taken. `whole` checks any
        replay too.
        """
        *others, last_resort = reversed(candidates(Path(run).expanduser()))
        for path in others:
            try:
                return cls._at(path, whole)
            except DamagedCheckpoint as error:
                warn(f"{error}, so the one before it is used.")
        return cls._at(last_resort, whole)

    @classmethod
    def _at(cls, path: Path, whole: bool) -> "Checkpoint":
        meta, state = file_format.read(path, whole)
        if "agent" not in state:
            raise UsageError(f"{path} holds demonstrations, not weights. Fit some with rlkit clone.")
        migrate(meta, state)
        return cls(path, meta, state)

    @property
    def spec(self) -> EnvSpec:
        return EnvSpec.from_json(self.meta["spec"])

    def policy(
        self,
        model: OwnModule | None = None,
        device: str | torch.device = "cpu",
        agent_class: classes.AgentClass | None = None,
        trust_code: bool = False,
    ) -> Policy:
        if isinstance(model, torch.nn.Module):
            model = copy.deepcopy(model)  # the caller's own may still be training, or serve another policy
        try:
            agent = classes.rebuilt_agent(self.meta, agent_class, model, trust_code)
        except UsageError as error:
            raise UsageError(f"Cannot load {self.path}. {error}") from error.__cause__
        self.load_into(agent)
        agent.place(device)
        agent.spec = replace(agent.spec, preprocess=self._preprocess(trust_code))
        return Policy(agent, self.state.get("sampler", {}).get("longest_episode") or None)

    def _preprocess(self, trust_code: bool) -> str | Unavailable | None:
        """Nothing is imported until the policy is evaluated, so only that is refused."""
        config = self.meta["config"]
        if isinstance(named := self.meta["preprocess"] or config.get("preprocess"), dict):
            return Unavailable(**named)
        refusal = None if trust_code else trust.refusal(config | {"preprocess": named}, ["preprocess"])
        return Unavailable(refusal) if refusal else named

    def load_into(
        self,
        agent: NetworkAgent,
        tags: Mapping[str, Any] | None = None,
        ignore_tags: Collection[str] = (),
    ) -> None:
        """Give `agent` these weights, if its env, its layers and any `tags` are as in training."""

        def kept(all_tags: Mapping[str, str]) -> dict[str, str]:
            return {key: value for key, value in all_tags.items() if key not in ignore_tags}

        trained, now = (replace(spec, tags=kept(spec.tags)) for spec in (self.spec, agent.spec))
        if agent.kind != self.meta["agent_kind"]:
            raise UsageError(
                f"{self.path} holds an agent for {self.meta['config']['algorithm']}, which a "
                f"{type(agent).__name__} cannot take the weights of."
            )
        if not classes.is_instance(agent, name := self.meta["agent_class"]):
            raise UsageError(
                f"{self.path} holds the weights of a {name}, which mean something else in a "
                f"{type(agent).__name__}. Use that class (--agent-class), or a subclass of it."
            )
        differences = [trained.difference(now), *_layer_differences(self.state["agent"], agent.state_dict())]
        if tags is not None:
            differences.append(tag_difference(kept(self.meta["tags"]), kept(checks.tags("tags", tags))))
        differences += [
            f"the {key} is {getattr(agent.settings, key)}, not {value}"
            for key, value in architecture(self.meta).items()
            if key not in ("hidden", *agent.unused_settings())
            and getattr(agent.settings, key, value) != value
        ]
        if found := [difference for difference in differences if difference]:
            raise UsageError(f"The weights in {self.path} do not fit: {'; '.join(found[:6])}.")
        agent.load_state_dict(self.state["agent"])


@checks.keywords
def load_policy(
    run: PathLike,
    *,
    model: OwnModule | None = None,
    device: str | torch.device = "cpu",
    tags: Mapping[str, Any] | None = None,
    agent_class: classes.AgentClass | None = None,
    trust_code: bool = False,
) -> Policy:
    """The policy of a run's latest checkpoint, of its best as RUN/best, or of the one that `run` names.

    `model` is your own model or encoder, in the form that the agent took it, if the run had one that cannot
    be imported.
    `agent_class` is your subclass of the agent, if the run had one that cannot be imported.
    `trust_code` lets a run that you did not train here import the code that it names.
    Each of `tags` must be as the run or its env declared it.
    """
    checkpoint, expected = Checkpoint.read(run), checks.tags("tags", tags or {})
    recorded = checkpoint.spec.tags | checkpoint.meta["tags"]
    if difference := tag_difference({key: recorded[key] for key in expected if key in recorded}, expected):
        raise UsageError(f"{checkpoint.path} was trained for something else: here, {difference}.")
    return checkpoint.policy(model, device, agent_class, checks.flag("trust_code", trust_code))


def load_weights(
    agent: NetworkAgent,
    run: PathLike,
    *,
    tags: Mapping[str, Any] | None = None,
    ignore_tags: Collection[str] = (),
) -> None:
    """Start a new stage or task from a run's weights and observation statistics, and nothing else."""
    Checkpoint.read(run).load_into(agent, tags, ignore_tags)


def _layer_differences(trained: Mapping[str, torch.Tensor], now: Mapping[str, torch.Tensor]) -> list[str]:
    theirs, ours = (
        {name: list(tensor.shape) for name, tensor in weights.items()} for weights in (trained, now)
    )
    changed = (name for name in theirs | ours if theirs.get(name) != ours.get(name))
    return [f"{name} is {ours.get(name, 'missing')}, not {theirs.get(name, 'missing')}" for name in changed]
