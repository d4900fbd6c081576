"""Recording what a policy does, with the masks that it did it under."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSource, EnvSpec, values
from rlkit.adapters.group import row_example
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.buffers import Tree, leaves, map_leaves, require_memory
from rlkit.errors import UsageError
from rlkit.evaluation import evaluate
from rlkit.evaluation.copies import KeptEnv
from rlkit.evaluation.episodes import OnStep
from rlkit.evaluation.players import AnyPolicy, spec_of
from rlkit.experiments.recording import Recording
from rlkit.runners import checkpoint_format
from rlkit.runners.config_tables import describe_env
from rlkit.system import trust
from rlkit.system.files import PathLike

FIRST_SEED = 1_000_000
"""Far from the seeds of evaluation, so that a clone is not tested on what it was shown."""


@dataclass(frozen=True)
class Demonstrations:
    spec: EnvSpec
    config: dict[str, Any]
    """The env's entries of a config.toml."""
    steps: Tree
    """[N]: whole episodes, one after another, with a batch's fields.

    As in a batch, a truncated episode's final observation has a row of its own, which is not valid.
    """

    @property
    def n_steps(self) -> int:
        """The real env steps."""
        return int(np.count_nonzero(self.steps.valid))

    def save(self, path: PathLike) -> None:
        """As a new folder, in the format of a checkpoint."""
        meta = {"spec": self.spec.to_json(), "config": self.config}
        checkpoint_format.write(
            checkpoint_format.new_path(path), meta, {"demonstrations": leaves(self.steps)}
        )

    @classmethod
    def load(cls, path: PathLike) -> "Demonstrations":
        path = Path(path).expanduser()
        if (file := path / checkpoint_format.TENSORS).is_file():
            # It is only mapped, but each epoch reads all of it in a random order.
            advice = "Record fewer episodes: {:.0%} of these would fit.".format
            require_memory(f"the demonstrations in {path}", {"their steps": file.stat().st_size}, advice)
        meta, state = checkpoint_format.read(path) if (path / checkpoint_format.META).exists() else ({}, {})
        if "demonstrations" not in state:
            raise UsageError(f"{path} holds no demonstrations. Make some with rlkit record.")
        spec, saved = EnvSpec.from_json(meta["spec"]), iter(state["demonstrations"])
        return cls(spec, meta["config"], map_leaves(lambda _: next(saved), Tree(row_example(spec))))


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
    step_limit: int | None = None,
) -> Demonstrations:
    """Play whole episodes as `evaluate` does, and keep them."""
    trained = spec_of(policy)
    preprocess = preprocessing_of(trained, preprocess)
    duration_key = duration_key or (trained.duration_key if trained else None)
    masks, mask_key = (trained.masks, trained.mask_key) if trained else (True, mask_key)
    source = EnvSource(env, env_args, masks, mask_key, vectorized, preprocess, duration_key, training=False)
    options: dict[str, Any] = {"seed": seed, "stochastic": stochastic, "step_limit": step_limit}
    options |= {
        "env_args": env_args,
        "vectorized": vectorized,
        "preprocess": preprocess or "none",
        "mask_key": mask_key,
    }
    with closing(KeptEnv()) as kept:
        spec = kept.probe(source, checks.seed("seed", seed))
        recording = Recording(row_example(spec), checks.count("episodes", episodes))
        evaluate(policy, env, episodes, on_step=_recorder(spec, recording), kept=kept, **options)
    trust.note_own(config := describe_env(source))  # a clone's checkpoint names the same env
    return Demonstrations(spec, config, recording.finish())


def _recorder(spec: EnvSpec, recording: Recording) -> OnStep:
    read_observation, read_action = map(
        values.observation_reader, (spec.observation_space, spec.action_space)
    )
    reader = MaskReader(spec.action_space, spec.mask_source) if spec.mask_source else None

    def keep(_: Any, step: dict[str, Any]) -> None:
        row = {"observation": read_observation(step["observation"]), "action": read_action(step["action"])}
        row |= {"first": step["step"] == 1, "reward": step["reward"], "valid": True}
        row |= {"terminated": step["terminated"], "truncated": step["truncated"] and not step["terminated"]}
        if reader:
            row["mask"] = reader.read(step["mask"])
        if spec.duration_key:
            row["duration"] = values.read_duration(step["info"], spec.duration_key)
        recording.add(row)
        if row["truncated"]:
            # It keeps the action before it, since only its value is used.
            final = row | dict.fromkeys(row.keys() & {"first", "reward", "duration", "truncated", "valid"}, 0)
            final["observation"] = read_observation(step["next_observation"])
            if reader:
                final["mask"] = reader.read(step["next_mask"], stand_in=row["mask"])
            recording.add(final)
        if step["terminated"] or step["truncated"]:
            recording.end_episode()

    return keep
