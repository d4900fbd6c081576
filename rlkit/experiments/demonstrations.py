"""Recording what a policy does, with the masks that it did it under."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSettings, EnvSource, EnvSpec, values
from rlkit.adapters.group import step_example
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.buffers import Tree, leaves, map_leaves, require_memory
from rlkit.buffers.tree import named_leaves
from rlkit.checkpoints import file_format
from rlkit.config import trust
from rlkit.config.tables import describe_env
from rlkit.errors import UsageError
from rlkit.evaluation import evaluate
from rlkit.evaluation.env_pool import EnvCache
from rlkit.evaluation.episodes import OnStep
from rlkit.evaluation.players import AnyPolicy, spec_of
from rlkit.system.files import PathLike

FIRST_SEED = 1_000_000
"""Far from the seeds of evaluation, so that a clone is not tested on what it was shown."""
_MIN_GROWTH_BYTES = 2**20
# Fewer say too little of how long the others will be.
_MIN_EPISODES_TO_JUDGE = 3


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
        file_format.write(file_format.new_path(path), meta, {"demonstrations": leaves(self.steps)})

    @classmethod
    def load(cls, path: PathLike) -> "Demonstrations":
        path = Path(path).expanduser()
        if (file := path / file_format.TENSORS).is_file():
            # It is only mapped, but each epoch reads all of it in a random order.
            advice = "Record fewer episodes: {:.0%} of these would fit.".format
            require_memory(f"the demonstrations in {path}", {"their steps": file.stat().st_size}, advice)
        meta, state = file_format.read(path) if (path / file_format.META).exists() else ({}, {})
        if "demonstrations" not in state:
            raise UsageError(f"{path} holds no demonstrations. Make some with rlkit record.")
        spec, saved = EnvSpec.from_json(meta["spec"]), iter(state["demonstrations"])
        return cls(spec, meta["config"], map_leaves(lambda _: next(saved), Tree(step_example(spec))))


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
    settings = EnvSettings(env_args or {}, preprocess, vectorized, masks, mask_key, duration_key)
    source = EnvSource(env, settings, training=False)
    options: dict[str, Any] = {"seed": seed, "stochastic": stochastic, "step_limit": step_limit}
    options |= {
        "env_args": env_args,
        "vectorized": vectorized,
        "preprocess": preprocess or "none",
        "mask_key": mask_key,
    }
    with closing(EnvCache()) as kept:
        spec = kept.probe(source, checks.seed("seed", seed))
        recording = Recording(step_example(spec), checks.count("episodes", episodes))
        evaluate(policy, env, episodes, on_step=_recorder(spec, recording), kept=kept, **options)
    trust.note_own(config := describe_env(source))  # a clone's checkpoint names the same env
    return Demonstrations(spec, config, recording.finish())


def _recorder(spec: EnvSpec, recording: "Recording") -> OnStep:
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


class Recording:
    """The rows of a given number of episodes. It refuses as soon as it is clear that they will not fit."""

    def __init__(self, example: Mapping[str, Any], episodes: int) -> None:
        self._rows: Tree = map_leaves(_no_rows_like, Tree(example))
        self._row_bytes = {
            name: leaf.itemsize * math.prod(leaf.shape[1:]) for name, leaf in named_leaves(self._rows)
        }
        self._episodes, self._size, self._capacity = episodes, 0, 0
        self._ends = [0]
        self._next_check = _MIN_EPISODES_TO_JUDGE
        self._require(episodes, f"{episodes:,} episodes, even of one step each")

    def add(self, row: Mapping[str, Any]) -> None:
        if self._size == self._capacity:
            more = max(1, self._size // 16, _MIN_GROWTH_BYTES // sum(self._row_bytes.values()))
            self._require(more, f"episode {len(self._ends):,}, after {self._size:,} steps in all")
            self._resize(self._size + more)
        self._rows[self._size] = row
        self._size += 1

    def end_episode(self) -> None:
        self._ends.append(self._size)
        if (done := len(self._ends) - 1) < self._next_check:
            return
        self._next_check += 1 + done // 8  # since a check costs more than a short episode
        lengths, left = np.diff(self._ends), self._episodes - done
        # On the low side, so that a few long episodes do not get a recording refused that would have fitted.
        length = int(max(lengths.min(), lengths.mean() - 3 * lengths.std(ddof=1) / math.sqrt(done)))
        rows = max(0, self._size + left * length - self._capacity)
        self._require(rows, f"{left:,} more episodes of about {length:,} steps")

    def finish(self) -> Tree:
        self._resize(self._size)
        return self._rows

    def _resize(self, capacity: int) -> None:
        """In place, where the allocator moves a large array's pages and copies nothing."""
        for leaf in leaves(self._rows):
            leaf.resize((capacity, *leaf.shape[1:]), refcheck=False)
        self._capacity = capacity

    def _require(self, rows: int, what: str) -> None:
        def advise(share: float) -> str:
            if not self._size:
                return "Record far fewer episodes (--episodes)."
            fitting = int((self._size + share * rows) * (len(self._ends) - 1) / max(1, self._ends[-1]))
            fewer = f"Record at most {fitting:,} episodes (--episodes), or cut" if fitting else "Cut"
            return f"{fewer} each one shorter with step_limit (--step-limit)."

        require_memory(f"recording {what}", {n: rows * size for n, size in self._row_bytes.items()}, advise)


def _no_rows_like(example: Any) -> Any:
    return np.empty((0, *np.shape(example)), np.asarray(example).dtype)
