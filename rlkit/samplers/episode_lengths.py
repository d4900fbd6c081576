"""How long a sampler's episodes have been, by which evaluation tells a long episode from an endless one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.buffers import Batch
from rlkit.buffers.episodes import column

# An episode under way may be one that never ends, and would then raise the figure without bound.
_MOST_UNDER_WAY = 1_000


class EpisodeLengths:
    def __init__(self, n_envs: int) -> None:
        self.longest = 0
        """The steps of the longest episode. One that is under way counts with up to a thousand."""
        self.has_any_ended = False
        self._under_way = np.zeros(n_envs, np.int64)

    def add(self, batch: Batch) -> None:
        if batch.episodes:
            self.has_any_ended = True
            self.longest = max(self.longest, int(column(batch.episodes, "length").max()))
        if self.longest < _MOST_UNDER_WAY:
            edges = batch.edges
            self._under_way = self._under_way * ~edges.has_first + edges.last_steps
            self.longest = max(self.longest, min(int(self._under_way.max()), _MOST_UNDER_WAY))

    def state_dict(self) -> dict[str, Any]:
        return {
            "longest_episode": self.longest,
            "has_any_ended": self.has_any_ended,
            "under_way": self._under_way.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.longest, self.has_any_ended = state.get("longest_episode", 0), state.get("has_any_ended", False)
        saved = state.get("under_way", ())
        self._under_way[:] = saved if len(saved) == len(self._under_way) else 0
