"""A fair sample of a run's latest episodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch, Episode
from rlkit.buffers.episodes import column

WINDOW = 100

Figures = dict[str, Array]
"""By name, a number for each of some episodes."""


class LatestEpisodes:
    """Keeps figures of each env's latest episodes: equally many from each, and `window` or more in all.

    The last to end, whatever their env, would be no fair sample. Envs that start together end their short
    episodes first, and those are often all successes or all failures.
    """

    def __init__(self, figures_of: Callable[[Sequence[Episode]], Figures], window: int = WINDOW) -> None:
        self._figures_of, self._window = figures_of, window
        self._are_envs_new = False
        self._under_way: Array = np.zeros(0, bool)
        """Which envs were inside an episode as the last batch ended."""
        self._ended: Array = np.zeros(0, np.int64)
        self._env: Array = np.zeros(0, np.int64)
        """Of each episode that is kept. They are sorted by it, and then by age."""
        self.kept: Figures = figures_of([])

    def note_new_envs(self) -> None:
        """They end their short episodes first again, so the count starts anew with the next batch."""
        self._are_envs_new = True

    def add(self, batch: Batch) -> None:
        if len(self._ended) != (n_envs := batch.valid.shape[1]):
            self._ended, self._env, self.kept = (
                np.zeros(n_envs, np.int64),
                self._env[:0],
                self._figures_of([]),
            )
        starts, will_start, *_ = batch.edges
        # Only envs that were made anew between two batches start an episode without having ended one.
        if len(self._under_way) == len(starts) and np.count_nonzero(self._under_way & starts):
            self.note_new_envs()
        self._under_way = ~will_start
        if self._are_envs_new:
            self._ended, self._are_envs_new = np.zeros_like(self._ended), False
        if batch.episodes:
            self._keep(batch.episodes)

    @property
    def even_count(self) -> int:
        """The episodes so far, with no more counted from any env than the slowest has ended."""
        return len(self._ended) and len(self._ended) * _least(self._ended)

    def state(self) -> dict[str, Any]:
        return {"ended": self._ended, "env": self._env, "kept": self.kept, "under_way": self._under_way}

    def load(self, state: Any, episode_of: Callable[[Any], Episode]) -> None:
        """Older checkpoints list each env's count and entries, which `episode_of` reads."""
        state = state if isinstance(state, dict) else {"envs": state}
        if (envs := state.get("envs")) is not None:
            state = state | {
                "ended": np.array([ended for ended, _ in envs], np.int64),
                "env": np.array([env for env, (_, kept) in enumerate(envs) for _ in kept], np.int64),
                "kept": self._figures_of([episode_of(entry) for _, kept in envs for entry in kept]),
            }
        self._ended, self._env = state["ended"], state["env"]
        self._under_way = state.get("under_way", np.zeros(0, bool))
        self.kept = {name: state["kept"].get(name, np.full(len(self._env), math.nan)) for name in self.kept}

    def _keep(self, episodes: Sequence[Episode]) -> None:
        n_envs, new_env = len(self._ended), column(episodes, "env")
        new = np.bincount(new_env, minlength=n_envs)
        self._ended = self._ended + new
        # A batch that has more than the window gives a steadier mean, for no more lag.
        share = max(math.ceil(self._window / n_envs), _least(new))
        env = np.concatenate([self._env, new_env])
        # numpy sorts numbers of up to 16 bits in linear time.
        order = env.astype(np.min_scalar_type(n_envs - 1)).argsort(kind="stable")
        env = env.take(order)
        # An episode is among its env's last `share` if the one so many places on is of another env.
        is_kept = np.ones(len(env), bool)
        is_kept[:-share] = env[:-share] != env[share:]
        self._env, order = env.compress(is_kept), order.compress(is_kept)
        figures = self._figures_of(episodes).items()
        self.kept = {name: np.concatenate([self.kept[name], each]).take(order) for name, each in figures}


def _least(counts: Array) -> int:
    return int(counts[counts.argmin()])  # on a few envs, four times as quick as min()
