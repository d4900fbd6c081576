"""What a sampler hands to an algo."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.buffers.arrays import Array, Values, namespace, to_host
from rlkit.buffers.episodes import Episode
from rlkit.buffers.tree import concatenate, leaves, map_leaves, to_device

# The fields that hold a value for each env, with the axis of the envs.
_ARRAYS = {
    **dict.fromkeys(("observation", "mask", "first", "action", "reward", "duration", "log_prob"), 1),
    **{"terminated": 1, "truncated": 1, "valid": 1, "state": 0},
}


class Boundaries(NamedTuple):
    """Host arrays [B]: all that episode statistics need of `first` and `valid`."""

    is_first_at_start: Array
    is_first_at_end: Array
    has_first: Array
    """Whether any row starts an episode."""
    last_steps: Array
    """The steps in this batch of the episode that is under way at its end."""


def find_boundaries(first: Values, valid: Values) -> list[Values]:
    """The fields of `Boundaries`, from `first` [T + 1, B] and `valid` [T, B]. It does not wait for a GPU."""
    xp = namespace(first)
    rows = xp.arange(len(first), dtype=xp.int32, device=first.device)[:, None]
    latest = xp.amax(first * rows, 0)
    return [first[0], first[-1], xp.any(first, 0), (valid & (rows[:-1] >= latest)).sum(0, dtype=xp.int32)]


@dataclass(frozen=True)
class Batch:
    """T rows from B envs, borrowed until the next `collect`: numpy arrays, or a `DeviceSampler`'s tensors.

    Row t + 1 holds the successor of row t, unless row t is terminated. So a truncated episode's
    final observation keeps a row of its own, which is not valid, and the next episode follows it.
    """

    observation: Any
    """[T + 1, B, ...]: an array, or a `Tree` for Dict and Tuple spaces."""
    mask: Array | None
    """[T + 1, B, M]: true where an action is legal. None for an env without masks."""
    action: Any
    """[T, B, ...], an array or a `Tree`, in the env's units. A Box's is stored before it is clipped."""
    reward: Array
    terminated: Array
    truncated: Array
    """Never set together with `terminated`, which outranks it."""
    valid: Array
    """[T, B]: true where the env really stepped."""
    first: Array
    """[T + 1, B]: true where an observation is its episode's first."""
    duration: Array | None = None
    """[T, B]: how long each step took, if the env says."""
    state: Array | None = None
    """[B, S]: a recurrent agent's state at row 0."""
    episodes: Sequence[Episode] = field(default_factory=list)
    lag: int = 0
    """How many updates old the weights that acted are."""
    log_prob: Array | None = None
    """[T, B]: each action's log-probability under the weights that acted. Only where it may lag."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Of `env` and `inference`, the most that any one process spent; and this process's `waiting`."""
    failures: list[str] = field(default_factory=list)
    """The error behind each restart of an env or worker."""
    free_cores: int | None = None
    """The cores that are left for learning, if sampling goes on meanwhile."""

    @staticmethod
    def joined(batches: "list[Batch]") -> "Batch":
        """The arrays of several batches side by side, with all else from the first."""
        if len(batches) == 1:
            return batches[0]
        arrays = {
            name: concatenate([getattr(each, name) for each in batches], _ARRAYS[name]) for name in _ARRAYS
        }
        return replace(batches[0], **arrays)

    def numpy(self) -> "Batch":
        """With numpy arrays: the same memory on the CPU, and one download from a GPU."""
        if not isinstance(self.valid, Tensor):
            return self
        fields = self._arrays()
        arrays = iter(to_host([leaf for field in fields.values() for leaf in leaves(field)]))
        return replace(self, **{name: map_leaves(lambda _: next(arrays), fields[name]) for name in fields})

    def to(self, device: torch.device) -> "Batch":
        """With tensors on `device`."""
        fields = self._arrays().items()
        return replace(
            self, **{name: map_leaves(lambda x: to_device(x, device), each) for name, each in fields}
        )

    def discount(self, gamma: float) -> Any:
        """What each step's successor is worth beside it: gamma, or [T, B] where steps take time."""
        return gamma if self.duration is None else gamma**self.duration

    @property
    def steps(self) -> int:
        """The real env steps in the batch."""
        if not isinstance(self.valid, Tensor):
            return int(np.count_nonzero(self.valid))
        # Counting waits for a GPU, so it is done again only if `valid` has been written to.
        if vars(self).get("_counted", (None,))[0] != private_apis.write_count(self.valid):
            self.note_steps(int(self.valid.sum()))
        return vars(self)["_counted"][1]

    def note_steps(self, steps: int) -> None:
        """For a sampler that has counted them already."""
        vars(self)["_counted"] = private_apis.write_count(cast(Tensor, self.valid)), steps

    @property
    def boundaries(self) -> Boundaries:
        """For episode statistics. From a GPU this is one download, unless `note_boundaries` came first."""
        if "_boundaries" not in vars(self):
            found = find_boundaries(self.first, self.valid)
            self.note_boundaries(to_host(found) if isinstance(self.first, Tensor) else found)
        return vars(self)["_boundaries"]  # type: ignore[no-any-return]

    def note_boundaries(self, arrays: Sequence[Array]) -> None:
        """For a sampler that has downloaded `find_boundaries(first, valid)` along with something else."""
        vars(self)["_boundaries"] = Boundaries(*arrays)

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}
