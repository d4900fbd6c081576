"""The episodes that ended in a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from rlkit.buffers.arrays import Array


@dataclass(frozen=True)
class Episode:
    """An episode that ended."""

    total_reward: float
    """Its undiscounted return."""
    length: int
    """Its number of steps."""
    info: dict[Any, Any]
    """A copy of its last step's info."""
    env: int
    """The index of its env, which is the env's column in the batch."""
    row: int
    """The row of its last step."""


@dataclass(frozen=True, eq=False)
class EpisodeTable(Sequence[Episode]):
    """Episodes stored as one array per field, because a batch from a device may end tens of thousands.

    They are sorted by row, and then by env.
    """

    total_reward: Array
    length: Array
    info: dict[str, tuple[Array, Array]]
    """For each info key: its values, and a mask of the episodes that have the key."""
    env: Array
    row: Array

    def __len__(self) -> int:
        return len(self.env)

    @overload
    def __getitem__(self, i: int) -> Episode: ...
    @overload
    def __getitem__(self, i: slice) -> list[Episode]: ...
    def __getitem__(self, i: int | slice) -> Episode | list[Episode]:
        if isinstance(i, slice):
            return [self[each] for each in range(len(self))[i]]
        info = {key: values[i].item() for key, (values, is_present) in self.info.items() if is_present[i]}
        total, length = float(self.total_reward[i]), int(self.length[i])
        return Episode(total, length, info, int(self.env[i]), int(self.row[i]))


def column(episodes: Sequence[Episode], name: str) -> Array:
    """Returns one field of all the episodes as an array. The field cannot be `info`."""
    if isinstance(episodes, EpisodeTable):
        return getattr(episodes, name)  # type: ignore[no-any-return]
    return np.array([getattr(episode, name) for episode in episodes])


def side_by_side(parts: Sequence[Sequence[Episode]], n_envs: int) -> Sequence[Episode]:
    """Merges the episodes of batches with `n_envs` envs each. Env j of batch i becomes i * n_envs + j."""
    tables = [part for part in parts if isinstance(part, EpisodeTable)]
    if len(tables) < len(parts):
        return [replace(each, env=i * n_envs + each.env) for i, part in enumerate(parts) for each in part]
    tables = [replace(table, env=i * n_envs + table.env) for i, table in enumerate(tables)]
    order = np.concatenate([table.row for table in tables]).argsort(kind="stable")
    info = {}
    for key in dict.fromkeys(key for table in tables for key in table.info):
        entries = [table.info.get(key, np.zeros((2, len(table)), bool)) for table in tables]
        values, is_present = (np.concatenate(each)[order] for each in zip(*entries, strict=True))
        info[key] = values, is_present
    names = "total_reward", "length", "env", "row"
    fields = {name: np.concatenate([column(table, name) for table in tables])[order] for name in names}
    return EpisodeTable(info=info, **fields)
