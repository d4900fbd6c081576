"""The episodes that ended in a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlkit.buffers.tree import Array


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


@dataclass(frozen=True, eq=False)
class EpisodeTable(Sequence[Episode]):
    """Episodes as one array for each field, since a batch from a device may end tens of thousands.

    They are in the order of their rows, and within a row of their envs.
    """

    total_reward: Array
    length: Array
    info: dict[str, tuple[Array, Array]]
    """For each key: its values, and which of the episodes have one."""
    env: Array
    row: Array

    def __len__(self) -> int:
        return len(self.env)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return [self[each] for each in range(len(self))[i]]
        info = {key: values[i].item() for key, (values, is_given) in self.info.items() if is_given[i]}
        total, length = float(self.total_reward[i]), int(self.length[i])
        return Episode(total, length, info, int(self.env[i]), int(self.row[i]))
