"""The batch of experience that a sampler hands to an algo, and a summary of its episode boundaries."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.buffers.arrays import Array, Values, namespace, to_host
from rlkit.buffers.episodes import Episode
from rlkit.buffers.tree import Field, concatenate, leaves, map_leaves, to_device

# The per-env fields of `Batch`, each with the index of its env axis.
_ARRAYS = {
    **dict.fromkeys(("observation", "mask", "first", "action", "reward", "duration", "log_prob", "info"), 1),
    **{"terminated": 1, "truncated": 1, "valid": 1, "seat": 1, "state": 0},
}


class Boundaries(NamedTuple):
    """The summary of `first` and `valid` that episode statistics need. Each field is a numpy array [B]."""

    is_first_at_start: Array
    is_first_at_end: Array
    has_first: Array
    """Whether any row starts an episode."""
    last_steps: Array
    """How many steps of this batch belong to the episode that is still running when the batch ends."""


def find_boundaries(first: Values, valid: Values) -> list[Values]:
    """Computes the fields of `Boundaries` from `first` [T + 1, B] and `valid` [T, B], without a GPU sync."""
    xp = namespace(first)
    rows = xp.arange(len(first), dtype=xp.int32, device=first.device)[:, None]
    last_start = xp.amax(first * rows, 0)
    return [first[0], first[-1], xp.any(first, 0), (valid & (rows[:-1] >= last_start)).sum(0, dtype=xp.int32)]


@dataclass(frozen=True)
class Batch:
    """T rows from B envs, as numpy arrays or a `DeviceSampler`'s tensors. Valid until the next `collect`.

    Row t + 1 holds the successor of row t, unless row t is terminated. So the final observation of a
    truncated episode has its own row, which is marked invalid, and the next episode starts on the row after
    it.
    """

    observation: Any
    """[T + 1, B, ...]: an array, or a `Tree` for Dict and Tuple spaces."""
    mask: Array | None
    """[T + 1, B, M]: true where an action is legal. None for an env without masks."""
    action: Any
    """[T, B, ...], an array or a `Tree`, in the env's units. A Box's is stored before it is clipped."""
    reward: Array
    """[T, B]: the env's own rewards."""
    terminated: Array
    """[T, B]: true where a step reached a terminal state."""
    truncated: Array
    """[T, B]: true where an episode was cut short. If the env sets both flags, only `terminated` is kept."""
    valid: Array
    """[T, B]: true where the env really stepped."""
    first: Array
    """[T + 1, B]: true where an observation is its episode's first."""
    duration: Array | None = None
    """[T, B]: how long each step took, if the env reports it."""
    state: Array | None = None
    """[B, S]: a recurrent agent's state at row 0. In a game [B, seats, S], at each seat's first row."""
    episodes: Sequence[Episode] = field(default_factory=list)
    """The episodes that ended in this batch."""
    lag: int = 0
    """The policy lag: how many updates old the weights that chose the actions are."""
    log_prob: Array | None = None
    """[T, B]: each action's log-probability under the behaviour policy. None unless batches can lag."""
    seconds: dict[str, float] = field(default_factory=dict)
    """`env` and `inference` are the maximum over processes. `waiting` is this process's idle time."""
    failures: list[str] = field(default_factory=list)
    """The error behind each restart of an env or worker."""
    free_cores: int | None = None
    """The number of cores left for learning, if sampling continues in the background."""
    info: Any = None
    """A `Tree` with the sampler's `step_info_keys`, each [T, B, ...] in float64. An entry is NaN where a
    step's info lacks the key, and 0 where the row is not valid."""
    seat: Array | None = None
    """[T, B]: in a game, the index of the agent whose turn a row is. Each column is sorted by it."""

    @staticmethod
    def joined(batches: "list[Batch]") -> "Batch":
        """Concatenates the batches' arrays along the env axis. All other fields come from the first."""
        if len(batches) == 1:
            return batches[0]
        arrays = {
            name: concatenate([getattr(each, name) for each in batches], _ARRAYS[name]) for name in _ARRAYS
        }
        return replace(batches[0], **arrays)

    def numpy(self) -> "Batch":
        """Returns the batch as numpy arrays: views of CPU tensors, or a single copy from a GPU."""
        if not isinstance(self.valid, Tensor):
            return self
        fields = self._arrays()
        arrays = iter(to_host([leaf for field in fields.values() for leaf in leaves(field)]))
        return replace(self, **{name: map_leaves(lambda _: next(arrays), fields[name]) for name in fields})

    def to(self, device: torch.device) -> "Batch":
        """Returns the batch as tensors on `device`."""
        fields = self._arrays().items()
        return replace(
            self, **{name: map_leaves(lambda x: to_device(x, device), each) for name, each in fields}
        )

    def discount(self, gamma: float) -> Any:
        """Returns the discount per step: gamma, or gamma ** duration [T, B] if the env reports durations."""
        return gamma if self.duration is None else gamma**self.duration

    @property
    def steps(self) -> int:
        """The number of valid env steps in the batch."""
        if not isinstance(self.valid, Tensor):
            return int(np.count_nonzero(self.valid))
        # Counting forces a GPU sync, so the result is cached until `valid` is next written to.
        if vars(self).get("_counted", (None,))[0] != private_apis.write_count(self.valid):
            self.note_steps(int(self.valid.sum()))
        return vars(self)["_counted"][1]

    def note_steps(self, steps: int) -> None:
        """Cache `steps`, for a sampler that has already counted them."""
        vars(self)["_counted"] = private_apis.write_count(cast(Tensor, self.valid)), steps

    @property
    def boundaries(self) -> Boundaries:
        """The episode boundaries. On a GPU they cost one copy, unless `note_boundaries` was called."""
        if "_boundaries" not in vars(self):
            arrays = find_boundaries(self.first, self.valid)
            self.note_boundaries(to_host(arrays) if isinstance(self.first, Tensor) else arrays)
        return vars(self)["_boundaries"]  # type: ignore[no-any-return]

    def note_boundaries(self, arrays: Sequence[Array]) -> None:
        """Cache `boundaries`, for a sampler that has already copied `find_boundaries` to the host."""
        vars(self)["_boundaries"] = Boundaries(*arrays)

    def _arrays(self) -> dict[str, Field | Tensor]:
        return {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}
