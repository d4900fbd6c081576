"""The length of training's longest episode, from which evaluation takes its step limit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.buffers import Batch
from rlkit.buffers.episodes import column

# An unfinished episode counts as at most this long, because it may never end.
_MAX_UNFINISHED_LENGTH = 1_000


class EpisodeLengths:
    """Tracks the length of the longest episode across batches."""

    def __init__(self, n_envs: int) -> None:
        self.longest = 0
        """The length of the longest episode. An unfinished one counts as at most 1,000 steps."""
        self.has_any_ended = False
        self._current_lengths = np.zeros(n_envs, np.int64)

    def add(self, batch: Batch) -> None:
        if batch.episodes:
            self.has_any_ended = True
            self.longest = max(self.longest, int(column(batch.episodes, "length").max()))
        if self.longest < _MAX_UNFINISHED_LENGTH:
            boundaries = batch.boundaries
            self._current_lengths = self._current_lengths * ~boundaries.has_first + boundaries.last_steps
            self.longest = max(self.longest, min(int(self._current_lengths.max()), _MAX_UNFINISHED_LENGTH))

    def state_dict(self) -> dict[str, object]:
        return {
            "longest_episode": self.longest,
            "has_any_ended": self.has_any_ended,
            "under_way": self._current_lengths.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.longest, self.has_any_ended = state.get("longest_episode", 0), state.get("has_any_ended", False)
        saved = state.get("under_way", ())
        self._current_lengths[:] = saved if len(saved) == len(self._current_lengths) else 0
