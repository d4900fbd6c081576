"""A fair sample of a run's latest episodes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch, Episode

WINDOW = 100


class LatestEpisodes:
    """Keeps something of each env's latest episodes: equally many from each, and `window` or more in all.

    The last to end, whatever their env, would be no fair sample. Envs that start together end their short
    episodes first, and those are often all successes or all failures.
    """

    def __init__(self, keep: Callable[[Episode], Any], window: int = WINDOW) -> None:
        self._keep, self._window = keep, window
        self._envs: list[list[Any]] = []
        """For each env, how many episodes it has ended, and what is kept of the latest."""
        self._are_envs_new = False
        self._under_way: Array = np.zeros(0, bool)
        """Which envs were inside an episode as the last batch ended."""

    def note_new_envs(self) -> None:
        """They end their short episodes first again, so the count starts anew with the next batch."""
        self._are_envs_new = True

    def add(self, batch: Batch) -> None:
        if len(self._envs) != (n_envs := batch.valid.shape[1]):
            self._envs = [[0, []] for _ in range(n_envs)]
        # Only envs that were made anew between two batches start an episode without having ended one.
        if len(self._under_way) == len(batch.first[0]) and (self._under_way & batch.first[0]).any():
            self.note_new_envs()
        self._under_way = ~batch.first[-1]
        if self._are_envs_new:
            self._envs, self._are_envs_new = [[0, kept] for _, kept in self._envs], False
        if not batch.episodes:
            return
        new: list[list[Any]] = [[] for _ in range(n_envs)]
        for episode in batch.episodes:
            new[episode.env].append(self._keep(episode))
        # A batch that has more than the window gives a steadier mean, for no more lag.
        share = max(math.ceil(self._window / n_envs), min(map(len, new)))
        pairs = zip(self._envs, new, strict=True)
        self._envs = [[ended + len(own), (kept + own)[-share:]] for (ended, kept), own in pairs]

    @property
    def kept(self) -> list[Any]:
        return [each for _, kept in self._envs for each in kept]

    @property
    def even_count(self) -> int:
        """The episodes so far, with no more counted from any env than the slowest has ended."""
        return len(self._envs) * min((int(ended) for ended, _ in self._envs), default=0)

    def state(self) -> dict[str, Any]:
        return {"envs": self._envs, "under_way": self._under_way}

    def load(self, state: dict[str, Any] | list[list[Any]]) -> None:
        """Older checkpoints hold only the envs' list."""
        state = state if isinstance(state, dict) else {"envs": state}
        self._envs, self._under_way = state["envs"], state.get("under_way", np.zeros(0, bool))
