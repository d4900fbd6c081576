"""The episodes that ended in a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlkit.buffers.arrays import Array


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


def column(episodes: Sequence[Episode], name: str) -> Array:
    """One field of all the episodes, other than `info`."""
    if isinstance(episodes, EpisodeTable):
        return getattr(episodes, name)  # type: ignore[no-any-return]
    return np.array([getattr(episode, name) for episode in episodes])


def side_by_side(parts: Sequence[Sequence[Episode]], n_envs: int) -> Sequence[Episode]:
    """The episodes of several batches of `n_envs` envs each, with the envs numbered on."""
    tables = [part for part in parts if isinstance(part, EpisodeTable)]
    if len(tables) < len(parts):
        return [replace(each, env=i * n_envs + each.env) for i, part in enumerate(parts) for each in part]
    tables = [replace(table, env=i * n_envs + table.env) for i, table in enumerate(tables)]
    order = np.concatenate([table.row for table in tables]).argsort(kind="stable")
    info = {}
    for key in dict.fromkeys(key for table in tables for key in table.info):
        pairs = [table.info.get(key, np.zeros((2, len(table)), bool)) for table in tables]
        values, is_given = (np.concatenate(each)[order] for each in zip(*pairs, strict=True))
        info[key] = values, is_given
    names = "total_reward", "length", "env", "row"
    fields = {name: np.concatenate([column(table, name) for table in tables])[order] for name in names}
    return EpisodeTable(info=info, **fields)
