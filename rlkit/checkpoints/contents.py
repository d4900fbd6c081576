"""Reading a checkpoint or a saved policy, and loading a policy or weights from it."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rlkit import checks
from rlkit.adapters import EnvSpec
from rlkit.adapters.spec import Unavailable, tag_difference
from rlkit.agents import NetworkAgent, OwnModule
from rlkit.agents.settings import FREE_TO_CHANGE
from rlkit.checkpoints.migrations import migrate
from rlkit.checkpoints.store import candidates
from rlkit.config import classes, trust
from rlkit.errors import DamagedCheckpoint, UsageError, warn
from rlkit.evaluation import Policy
from rlkit.saving import file_format
from rlkit.system.files import PathLike


def architecture(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the agent settings that the weights depend on."""
    saved = meta["agent"].items()
    return {key: tuple(v) if isinstance(v, list) else v for key, v in saved if key not in FREE_TO_CHANGE}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    meta: dict[str, Any]
    state: dict[str, Any]

    @classmethod
    def read(cls, run: PathLike, whole: bool = False) -> "Checkpoint":
        """Reads the checkpoint at a path, the latest of a run, or the best of a run given as RUN/best.

        If the run has other checkpoints, a damaged one is skipped with a warning. With `whole`, any replay
        shards are verified too.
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
            model = copy.deepcopy(model)  # the original may still be training, or be in another policy
        try:
            agent = classes.rebuilt_agent(self.meta, agent_class, model, trust_code)
        except UsageError as error:
            raise UsageError(f"Cannot load {self.path}. {error}") from error.__cause__
        self.load_into(agent)
        agent.place(device)
        agent.spec = replace(agent.spec, preprocess=self._preprocess(trust_code))
        policy = Policy(agent, self.state.get("sampler", {}).get("longest_episode") or None)
        policy.origin = self.meta
        return policy

    def _preprocess(self, trust_code: bool) -> str | Unavailable | None:
        """Untrusted preprocessing becomes `Unavailable`. Only evaluation imports it, so only that fails."""
        config = self.meta["config"]
        if isinstance(named := self.meta["preprocess"] or config.get("preprocess"), dict):
            return Unavailable(**named)
        refusal = None if trust_code else trust.refusal(config | {"preprocess": named}, ["preprocess"])
        return Unavailable(refusal) if refusal else named

    def load_into(
        self,
        agent: NetworkAgent,
        tags: Mapping[str, object] | None = None,
        ignore_tags: Collection[str] = (),
    ) -> None:
        """Load the weights into `agent`. Raises unless its env, layers and any `tags` match training."""

        def without_ignored(all_tags: Mapping[str, str]) -> dict[str, str]:
            return {key: value for key, value in all_tags.items() if key not in ignore_tags}

        trained, current = (
            replace(spec, tags=without_ignored(spec.tags)) for spec in (self.spec, agent.spec)
        )
        sizes = agent.sizes(trained)
        trained = sizes.spec_at(sizes.of_spec(current))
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
        differences = [
            trained.difference(current),
            *_layer_differences(self.state["agent"], agent.state_dict()),
        ]
        if tags is not None:
            differences.append(
                tag_difference(without_ignored(self.meta["tags"]), without_ignored(checks.tags("tags", tags)))
            )
        differences += [
            f"the {key} is {getattr(agent.settings, key)}, not {value}"
            for key, value in architecture(self.meta).items()
            if key not in ("hidden", "value_hidden", *agent.unused_settings())
            and getattr(agent.settings, key, value) != value
        ]
        if mismatches := [difference for difference in differences if difference]:
            raise UsageError(f"The weights in {self.path} do not fit: {'; '.join(mismatches[:6])}.")
        agent.load_state_dict(self.state["agent"])
        agent.set_value_units(**self.meta["value_units"] or {"scale": None})


@checks.keywords
def load_policy(
    run: PathLike,
    *,
    encoder: OwnModule | None = None,
    model: OwnModule | None = None,
    device: str | torch.device = "cpu",
    tags: Mapping[str, object] | None = None,
    agent_class: classes.AgentClass | None = None,
    trust_code: bool = False,
) -> Policy:
    """Loads a policy from a run's latest checkpoint, its best (RUN/best), one checkpoint, or a saved policy.

    Args:
        run: the run folder, checkpoint or saved policy.
        encoder: your own encoder, as you passed it to the agent. It is needed only if it cannot be imported.
        model: likewise your own model. It takes an encoder too.
        device: where the policy runs.
        tags: each must match the value that the run or its env declared.
        agent_class: your subclass of the agent. It too is needed only if it cannot be imported.
        trust_code: let a run that you did not train on this machine import the code that it names.
    """
    if encoder is not None and model is not None:
        raise UsageError("An agent has an encoder or a model of your own, so pass only that one.")
    model = encoder if model is None else model
    checkpoint, expected = Checkpoint.read(run), checks.tags("tags", tags or {})
    recorded = checkpoint.spec.tags | checkpoint.meta["tags"]
    if difference := tag_difference({key: recorded[key] for key in expected if key in recorded}, expected):
        raise UsageError(f"{checkpoint.path} was trained for something else: here, {difference}.")
    return checkpoint.policy(model, device, agent_class, checks.flag("trust_code", trust_code))


def load_weights(
    agent: NetworkAgent,
    run: PathLike,
    *,
    tags: Mapping[str, object] | None = None,
    ignore_tags: Collection[str] = (),
) -> None:
    """Load only a run's weights and observation statistics into `agent`, to start a new stage or task."""
    Checkpoint.read(run).load_into(agent, tags, ignore_tags)


def _layer_differences(trained: Mapping[str, torch.Tensor], current: Mapping[str, torch.Tensor]) -> list[str]:
    saved, shapes = (
        {name: list(tensor.shape) for name, tensor in weights.items()} for weights in (trained, current)
    )
    changed = (name for name in saved | shapes if saved.get(name) != shapes.get(name))
    return [f"{name} is {shapes.get(name, 'missing')}, not {saved.get(name, 'missing')}" for name in changed]
