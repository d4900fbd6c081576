"""Records a policy's episodes and action masks as `Demonstrations`, and saves and loads them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlkit import checks
from rlkit.adapters import EnvSettings, EnvSource, EnvSpec, values
from rlkit.adapters.group import step_example
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.padded_spaces import Cap, caps_in
from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.buffers import Array, Tree, leaves, map_leaves, require_memory
from rlkit.buffers.tree import named_leaves
from rlkit.config import trust
from rlkit.config.tables import describe_env
from rlkit.errors import UsageError
from rlkit.evaluation import Policy, evaluate
from rlkit.evaluation.env_pool import EnvCache
from rlkit.evaluation.episodes import OnStep
from rlkit.evaluation.players import AnyPolicy, spec_of
from rlkit.saving import file_format
from rlkit.system.files import PathLike

FIRST_SEED = 1_000_000
"""Far from the evaluation seeds, so that a cloned policy is not tested on its training episodes."""
_MIN_GROWTH_BYTES = 2**20
# Fewer episodes are too few to estimate the length of the rest.
_MIN_EPISODES_TO_ESTIMATE = 3


@dataclass(frozen=True)
class Demonstrations:
    """Episodes that `record` has played, for `clone` to learn from."""

    spec: EnvSpec
    config: dict[str, object]
    """The config.toml entries that describe the env."""
    steps: Tree
    """[N]: whole episodes, one after another, with a batch's fields.

    As in a batch, a truncated episode's final observation has a row of its own, which is not valid.
    """

    @property
    def n_steps(self) -> int:
        """The number of env steps, which excludes the rows of final observations."""
        return int(np.count_nonzero(self.steps.valid))

    def save(self, path: PathLike) -> None:
        """Save to a new folder, in the checkpoint format."""
        meta = {"spec": self.spec.to_json(), "config": self.config}
        file_format.write(file_format.new_path(path), meta, {"demonstrations": leaves(self.steps)})

    @classmethod
    def load(cls, path: PathLike) -> "Demonstrations":
        """Opens a folder that `save` or `rlkit record` wrote."""
        path = Path(path).expanduser()
        if (file := path / file_format.TENSORS).is_file():
            # The file is memory-mapped, but must fit in memory because each epoch reads it in random order.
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
    env_args: Mapping[str, object] | None = None,
    vectorized: bool = False,
    preprocess: EnvLike | None = None,
    mask_key: str | None = None,
    duration_key: str | None = None,
    max_items: Cap | None = None,
    max_edges: Cap | None = None,
    opponent: Any = None,
    seats: Sequence[str] | None = None,
    stochastic: bool = False,
    step_limit: int | None = None,
) -> Demonstrations:
    """Play whole episodes as `evaluate` does, and return them as demonstrations.

    Sets are padded to `max_items` and `max_edges`, by default a trained policy's.
    In a game, each episode is that of one seat.
    """
    trained_spec = spec_of(policy)
    preprocess = preprocessing_of(trained_spec, preprocess)
    duration_key = duration_key or (trained_spec.duration_key if trained_spec else None)
    masks, mask_key = (trained_spec.masks, trained_spec.mask_key) if trained_spec else (True, mask_key)
    settings = EnvSettings(env_args or {}, preprocess, vectorized, masks, mask_key, duration_key)
    seats = seats or (trained_spec.own_seats if trained_spec else ())
    # The agent's spec also has any sets that only the critic sees.
    if agent_spec := spec_of(policy.agent if isinstance(policy, Policy) else policy):
        trained_items, trained_edges = caps_in(agent_spec.without_state().observation_space)
        max_items, max_edges = max_items or trained_items, max_edges or trained_edges
    settings = replace(settings, max_items=max_items, max_edges=max_edges, seats=tuple(seats))
    source = EnvSource(env, settings, training=False)
    options: dict[str, Any] = {"seed": seed, "stochastic": stochastic, "step_limit": step_limit}
    options |= {
        "env_args": env_args,
        "vectorized": vectorized,
        "preprocess": preprocess or "none",
        "mask_key": mask_key,
        "opponent": opponent,
        "seats": seats,
    }
    with closing(EnvCache()) as cache:
        probed = cache.probe(source, checks.seed("seed", seed))
        spec = replace(probed, game=None)
        recording = Recording(step_example(spec), checks.count("episodes", episodes))
        on_step = _recorder(spec, recording, is_game=bool(probed.game))
        evaluate(policy, env, episodes, on_step=on_step, kept=cache, **options)
    trust.note_own(config := describe_env(source))  # a clone's checkpoint names the same env
    return Demonstrations(spec, config, recording.finish())


def _recorder(spec: EnvSpec, recording: "Recording", is_game: bool) -> OnStep:
    read_observation, read_action = map(
        values.observation_reader, (spec.observation_space, spec.action_space)
    )
    mask_reader = MaskReader(spec.action_space, spec.mask_source) if spec.mask_source else None

    def record_step(env: Any, step: dict[str, Any]) -> None:
        row = {"observation": read_observation(step["observation"]), "action": read_action(step["action"])}
        # A game's last reward makes the sum equal the team's mean return, so it is not the seat's own.
        reward = env.own_reward if is_game else step["reward"]
        row |= {"first": step["step"] == 1, "reward": reward, "valid": True}
        row |= {"terminated": step["terminated"], "truncated": step["truncated"] and not step["terminated"]}
        if mask_reader:
            row["mask"] = mask_reader.read(step["mask"])
        if spec.duration_key:
            row["duration"] = values.read_duration(step["info"], spec.duration_key)
        recording.add(row)
        if row["truncated"]:
            # The final observation's row repeats the last action, because only its value is used.
            final = row | dict.fromkeys(row.keys() & {"first", "reward", "duration", "truncated", "valid"}, 0)
            final["observation"] = read_observation(step["next_observation"])
            if mask_reader:
                final["mask"] = mask_reader.read(step["next_mask"], stand_in=row["mask"])
            recording.add(final)
        if step["terminated"] or step["truncated"]:
            recording.end_episode()

    return record_step


class Recording:
    """A growing buffer for a set number of episodes. Fails early if they will not fit in memory."""

    def __init__(self, example: Mapping[str, object], episodes: int) -> None:
        self._rows: Tree = map_leaves(_empty_buffer_like, Tree(example))
        self._row_bytes = {
            name: leaf.itemsize * math.prod(leaf.shape[1:]) for name, leaf in named_leaves(self._rows)
        }
        self._episodes, self._size, self._capacity = episodes, 0, 0
        self._ends = [0]
        self._next_check = _MIN_EPISODES_TO_ESTIMATE
        self._require_memory(episodes, f"{episodes:,} episodes, even of one step each")

    def add(self, row: Mapping[str, object]) -> None:
        if self._size == self._capacity:
            n_rows = max(1, self._size // 16, _MIN_GROWTH_BYTES // sum(self._row_bytes.values()))
            self._require_memory(n_rows, f"episode {len(self._ends):,}, after {self._size:,} steps in all")
            self._resize(self._size + n_rows)
        self._rows[self._size] = row
        self._size += 1

    def end_episode(self) -> None:
        self._ends.append(self._size)
        if (n_done := len(self._ends) - 1) < self._next_check:
            return
        self._next_check += 1 + n_done // 8  # a check costs more than a short episode
        lengths, n_left = np.diff(self._ends), self._episodes - n_done
        # Estimate low, so that a few long episodes do not reject a recording that would have fitted.
        length = int(max(lengths.min(), lengths.mean() - 3 * lengths.std(ddof=1) / math.sqrt(n_done)))
        n_rows = max(0, self._size + n_left * length - self._capacity)
        self._require_memory(n_rows, f"{n_left:,} more episodes of about {length:,} steps")

    def finish(self) -> Tree:
        self._resize(self._size)
        return self._rows

    def _resize(self, capacity: int) -> None:
        """Resize in place, so that the allocator can remap a large array's pages instead of copying."""
        for leaf in leaves(self._rows):
            leaf.resize((capacity, *leaf.shape[1:]), refcheck=False)
        self._capacity = capacity

    def _require_memory(self, n_rows: int, what: str) -> None:
        def advise(share: float) -> str:
            if not self._size:
                return "Record far fewer episodes (--episodes)."
            fitting = int((self._size + share * n_rows) * (len(self._ends) - 1) / max(1, self._ends[-1]))
            fewer = f"Record at most {fitting:,} episodes (--episodes), or cut" if fitting else "Cut"
            return f"{fewer} each one shorter with step_limit (--step-limit)."

        require_memory(f"recording {what}", {n: n_rows * size for n, size in self._row_bytes.items()}, advise)


def _empty_buffer_like(example: ArrayLike) -> Array:
    return np.empty((0, *np.shape(example)), np.asarray(example).dtype)
