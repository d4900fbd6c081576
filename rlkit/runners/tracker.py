"""The running figures of a run."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch, Episode, EpisodeTable
from rlkit.buffers.episodes import column
from rlkit.evaluation import metrics
from rlkit.runners.latest import WINDOW, Figures, LatestEpisodes


class Tracker:
    """Counts batches, and averages the latest `window` episodes or more, equally many from each env.

    Each of `info_keys` is read from an episode's last info, and gets a mean of its own.
    """

    _COUNTERS = ("iterations", "steps", "episodes", "restarts", "seconds", "spent")

    def __init__(self, window: int = WINDOW, info_keys: Sequence[str] = ()) -> None:
        self.iterations = self.steps = self.episodes = self.restarts = self._lag = 0
        self.seconds = 0.0
        self.info_keys_seen: set[str] = set()
        self._columns = {key: f"{metrics.label(key)}_mean" for key in info_keys}
        self._recent = LatestEpisodes(self._figures_of, window)
        self.spent = dict.fromkeys(("env", "inference", "learning", "waiting"), 0.0)
        """Seconds so far. Outside serial mode they overlap, so they do not add up to `seconds`."""
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last batch out of `seconds`."""
        self._started = time.perf_counter() - self.seconds

    def note_new_envs(self) -> None:
        """Say that envs have broken off their episodes, so that `even_episodes` starts anew."""
        self._recent.note_new_envs()

    def add(self, batch: Batch, learning_seconds: float = 0.0) -> dict[str, float]:
        """Take in a batch, and give a row for the log."""
        self.iterations += 1
        self.steps += batch.steps
        self.episodes += len(batch.episodes)
        self.restarts += len(batch.failures)
        self.seconds, self._lag = time.perf_counter() - self._started, batch.lag
        for name, seconds in (batch.seconds | {"learning": learning_seconds}).items():
            self.spent[name] += seconds
        self._recent.add(batch)
        return self.row()

    def row(self) -> dict[str, float]:
        """The means are NaN until an episode has ended."""
        kept = self._recent.kept
        return {
            "iteration": self.iterations,
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            "even_episodes": self._recent.even_count,
            **{name: self._info_mean(key) for key, name in self._columns.items()},
            "return_mean": _mean(kept["return"]),
            "length_mean": _mean(kept["length"]),
            "lag": self._lag,
            "restarts": self.restarts,
            **{f"{name}_seconds": seconds for name, seconds in self.spent.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._COUNTERS} | {"recent": self._recent.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._COUNTERS:
            setattr(self, name, state[name])
        self._recent.load(state["recent"], lambda entry: Episode(*entry, 0, 0))  # type: ignore[call-arg]
        kept = self._recent.kept
        self.info_keys_seen = {key for key in self._columns if not np.isnan(kept[f"info {key}"]).all()}
        self.restart_clock()

    def _figures_of(self, episodes: Sequence[Episode]) -> Figures:
        figures = {"return": column(episodes, "total_reward"), "length": column(episodes, "length")}
        for key in self._columns:
            values, is_amount = _numbers_under(key, episodes)
            figures[f"info {key}"], figures[f"is amount {key}"] = values, is_amount
            if key not in self.info_keys_seen and not np.isnan(values).all():
                self.info_keys_seen.add(key)
        return figures

    def _info_mean(self, key: str) -> float:
        """Of the episodes that have the key. A flag, which envs often set only when true, is else 0."""
        values, is_amount = self._recent.kept[f"info {key}"], self._recent.kept[f"is amount {key}"]
        known = values[values == values]
        is_flag = key in metrics.SUCCESS_KEYS or (len(known) and not np.count_nonzero(is_amount == 1))
        return _mean(known, len(values) if is_flag else None)


def _numbers_under(key: str, episodes: Sequence[Episode]) -> tuple[Array, Array]:
    """Each info's finite number or truth value, or else NaN; and which of them are numbers."""
    if not isinstance(episodes, EpisodeTable):
        found = [metrics.numbers_in({key: each.info.get(key)}).get(key) for each in episodes]
        is_amount = [not isinstance(value, bool | None) for value in found]
        return np.array(found, np.float64), np.array(is_amount, bool)
    values, is_given = episodes.info.get(key, np.zeros((2, len(episodes)), bool))
    is_given = is_given & np.isfinite(values)
    return np.where(is_given, values.astype(np.float64), math.nan), is_given & (values.dtype != bool)


def _mean(values: Array, count: int | None = None) -> float:
    count = len(values) if count is None else count
    return float(np.add.reduce(values)) / count if count else math.nan
