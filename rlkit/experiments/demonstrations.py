"""Recording what a policy does, with the masks that it did it under."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSource, EnvSpec, values
from rlkit.adapters.group import row_example
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.buffers import Batch, Tree, allocate, leaves
from rlkit.errors import UsageError
from rlkit.evaluation import Policy, evaluate
from rlkit.evaluation.players import AnyPolicy
from rlkit.runners import checkpoint_format
from rlkit.runners.config_tables import describe_env
from rlkit.system.files import PathLike

FIRST_SEED = 1_000_000
"""Far from the seeds of evaluation, so that a clone is not tested on what it was shown."""
_LEAST_COLUMN = 128


@dataclass(frozen=True)
class Demonstrations:
    spec: EnvSpec
    config: dict[str, Any]
    """The env's entries of a config.toml."""
    steps: Tree
    """[N]: whole episodes, one after another, with a batch's fields."""

    def save(self, path: PathLike) -> None:
        """As a new folder, in the format of a checkpoint."""
        meta = {"spec": self.spec.to_json(), "config": self.config}
        checkpoint_format.write(
            checkpoint_format.new_path(path), meta, {"demonstrations": leaves(self.steps)}
        )

    @classmethod
    def load(cls, path: PathLike) -> "Demonstrations":
        path = Path(path).expanduser()
        meta, state = checkpoint_format.read(path) if (path / checkpoint_format.META).exists() else ({}, {})
        if "demonstrations" not in state:
            raise UsageError(f"{path} holds no demonstrations. Make some with rlkit record.")
        spec, saved = EnvSpec.from_json(meta["spec"]), state["demonstrations"]
        steps = allocate(row_example(spec), (len(saved[0]),))
        for ours, theirs in zip(leaves(steps), saved, strict=True):
            ours[:] = theirs
        return cls(spec, meta["config"], steps)

    def as_batch(self) -> Batch:
        """Whole episodes packed into columns, so that a recurrent agent starts each from its beginning."""
        edges = np.append(np.flatnonzero(self.steps.first), len(self.steps.first))
        length, cuts = max(_LEAST_COLUMN, int(np.diff(edges).max())), [0]
        while cuts[-1] < edges[-1]:
            cuts.append(edges[np.searchsorted(edges, cuts[-1] + length, "right") - 1])
        buffer = allocate(row_example(self.spec), (length + 1, len(cuts) - 1))
        for column, (start, stop) in enumerate(itertools.pairwise(cuts)):
            buffer[:, column] = self.steps[np.arange(start, start + length + 1).clip(max=stop - 1)]
            buffer.valid[stop - start :, column] = False
        fields = dict(buffer.items())
        seen = {name: fields.pop(name, None) for name in ("observation", "mask", "first")}
        return Batch(**seen, **{name: field[:-1] for name, field in fields.items()})


@checks.keywords
def record(
    policy: AnyPolicy,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int = FIRST_SEED,
    env_args: Mapping[str, Any] | None = None,
    vectorized: bool = False,
    preprocess: EnvLike | None = None,
    mask_key: str | None = None,
    duration_key: str | None = None,
    stochastic: bool = False,
) -> Demonstrations:
    """Play whole episodes as `evaluate` does, and keep them."""
    trained = policy.spec if isinstance(policy, Policy | Agent) else None
    duration_key = duration_key or (trained.duration_key if trained else None)
    masks, mask_key = (trained.masks, trained.mask_key) if trained else (True, mask_key)
    source = EnvSource(env, env_args, masks, mask_key, vectorized, preprocess, duration_key, training=False)
    spec, rows = source.probe(), []
    read_observation, read_action = map(
        values.observation_reader, (spec.observation_space, spec.action_space)
    )
    reader = MaskReader(spec.action_space, spec.mask_source) if spec.mask_source else None

    def keep(_: Any, step: dict[str, Any]) -> None:
        row = {"observation": read_observation(step["observation"]), "action": read_action(step["action"])}
        row |= {"first": step["step"] == 1, "reward": step["reward"], "valid": True}
        # No final observation is kept to bootstrap from, so every end counts as a termination.
        row |= {"terminated": step["terminated"] or step["truncated"], "truncated": False}
        if reader:
            row["mask"] = reader.read(step["mask"])
        if spec.duration_key:
            row["duration"] = values.read_duration(step["info"], spec.duration_key)
        rows.append(row)

    options = {"env_args": env_args, "vectorized": vectorized, "preprocess": preprocess, "mask_key": mask_key}
    evaluate(policy, env, episodes, seed=seed, stochastic=stochastic, on_step=keep, **options)  # type: ignore[arg-type]
    steps = allocate(row_example(spec), (len(rows),))
    for i in reversed(range(len(rows))):
        steps[i] = rows.pop()
    return Demonstrations(spec, describe_env(source), steps)
