"""What a sampler hands to an algo."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlkit.buffers.tree import Array, concatenate


@dataclass(frozen=True)
class Episode:
    """An episode that ended."""

    total_reward: float
    length: int
    info: dict[Any, Any]
    """A copy of its last step's info."""
    env: int
    """Its env's index, which is its column in the batch."""
    row: int
    """The row of its last step."""


@dataclass(frozen=True)
class Batch:
    """T rows from B envs, as numpy arrays that are borrowed until the next `collect`.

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
    episodes: list[Episode] = field(default_factory=list)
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
        axes = dict.fromkeys(("observation", "mask", "first", "action", "reward", "duration", "log_prob"), 1)
        axes |= {"terminated": 1, "truncated": 1, "valid": 1, "state": 0}
        arrays = {name: concatenate([getattr(each, name) for each in batches], axes[name]) for name in axes}
        return replace(batches[0], **arrays)

    def discount(self, gamma: float) -> Any:
        """What each step's successor is worth beside it: gamma, or [T, B] where steps take time."""
        return gamma if self.duration is None else np.float32(gamma) ** self.duration

    @property
    def steps(self) -> int:
        """The real env steps in the batch."""
        return int(np.count_nonzero(self.valid))
