"""A run's statistics: counters, timings, and means over a window of recent episodes."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch, Episode, EpisodeTable
from rlkit.buffers.episodes import column
from rlkit.evaluation import metrics

WINDOW = 100

EpisodeStats = dict[str, Array]
"""Maps the name of a statistic to its value in each of N episodes [N]."""


class EpisodeWindow:
    """Keeps statistics of recent episodes: equally many per env, and at least `window` in total.

    Simply taking the last episodes to end would bias the mean. Envs that start together finish their short
    episodes first, and those are often all successes or all failures.
    """

    def __init__(self, stats_of: Callable[[Sequence[Episode]], EpisodeStats], window: int = WINDOW) -> None:
        self._stats_of, self._min_size = stats_of, window
        self._are_envs_new = False
        self._in_progress: Array = np.zeros(0, bool)
        """Which envs were in the middle of an episode when the last batch ended."""
        self._n_finished: Array = np.zeros(0, np.int64)
        """The number of episodes that each env has finished."""
        self._env_ids: Array = np.zeros(0, np.int64)
        """The env of each episode in the window. Episodes are sorted by env, and then oldest first."""
        self.stats: EpisodeStats = stats_of([])

    def note_new_envs(self) -> None:
        """New envs finish their short episodes first again, so the counts restart with the next batch."""
        self._are_envs_new = True

    def add(self, batch: Batch) -> None:
        if len(self._n_finished) != (n_envs := batch.valid.shape[1]):
            self._n_finished, self._env_ids, self.stats = (
                np.zeros(n_envs, np.int64),
                self._env_ids[:0],
                self._stats_of([]),
            )
        starts, will_start, *_ = batch.boundaries
        # An env that starts an episode without finishing the last one was recreated between batches.
        if len(self._in_progress) == len(starts) and np.count_nonzero(self._in_progress & starts):
            self.note_new_envs()
        self._in_progress = ~will_start
        if self._are_envs_new:
            self._n_finished, self._are_envs_new = np.zeros_like(self._n_finished), False
        if batch.episodes:
            self._keep(batch.episodes)

    @property
    def even_count(self) -> int:
        """The number of envs times the episodes finished by the env that has finished the fewest."""
        return len(self._n_finished) and len(self._n_finished) * _minimum(self._n_finished)

    def state(self) -> dict[str, object]:
        return {
            "ended": self._n_finished,
            "env": self._env_ids,
            "kept": self.stats,
            "under_way": self._in_progress,
        }

    def load(self, state: Any, episode_of: Callable[[Any], Episode]) -> None:
        """Also reads the older format, a (count, entries) pair per env. `episode_of` converts an entry."""
        state = state if isinstance(state, dict) else {"envs": state}
        if (envs := state.get("envs")) is not None:
            state = state | {
                "ended": np.array([count for count, _ in envs], np.int64),
                "env": np.array([env for env, (_, entries) in enumerate(envs) for _ in entries], np.int64),
                "kept": self._stats_of([episode_of(entry) for _, entries in envs for entry in entries]),
            }
        self._n_finished, self._env_ids = state["ended"], state["env"]
        self._in_progress = state.get("under_way", np.zeros(0, bool))
        self.stats = {
            name: state["kept"].get(name, np.full(len(self._env_ids), math.nan)) for name in self.stats
        }

    def _keep(self, episodes: Sequence[Episode]) -> None:
        n_envs, new_env = len(self._n_finished), column(episodes, "env")
        new_counts = np.bincount(new_env, minlength=n_envs)
        self._n_finished = self._n_finished + new_counts
        # If one batch overfills the window, using more of it gives a steadier mean with no extra lag.
        per_env = max(math.ceil(self._min_size / n_envs), _minimum(new_counts))
        env = np.concatenate([self._env_ids, new_env])
        # numpy sorts integers of up to 16 bits in linear time.
        order = env.astype(np.min_scalar_type(n_envs - 1)).argsort(kind="stable")
        env = env.take(order)
        # An episode is among its env's last `per_env` if the entry that far ahead belongs to another env.
        is_kept = np.ones(len(env), bool)
        is_kept[:-per_env] = env[:-per_env] != env[per_env:]
        self._env_ids, order = env.compress(is_kept), order.compress(is_kept)
        stats = self._stats_of(episodes).items()
        self.stats = {name: np.concatenate([self.stats[name], values]).take(order) for name, values in stats}


def _minimum(counts: Array) -> int:
    return int(counts[counts.argmin()])  # four times as fast as min() for a few envs


class Tracker:
    """Counts steps and episodes, and averages at least `window` recent episodes, equally many per env.

    Each of `info_keys` is read from an episode's last info, and its mean is logged too.
    """

    _COUNTERS = ("iterations", "steps", "episodes", "restarts", "seconds", "spent")

    def __init__(self, window: int = WINDOW, info_keys: Sequence[str] = ()) -> None:
        self.iterations = self.steps = self.episodes = self.restarts = self._lag = 0
        self.seconds = 0.0
        self.info_keys_seen: set[str] = set()
        self._columns = {key: f"{metrics.label(key)}_mean" for key in info_keys}
        self._window = EpisodeWindow(self._stats_of, window)
        self.spent = dict.fromkeys(("env", "inference", "learning", "waiting"), 0.0)
        """Seconds per activity. They overlap outside serial mode, so they do not add up to `seconds`."""
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last batch out of `seconds`."""
        self._started = time.perf_counter() - self.seconds

    def note_new_envs(self) -> None:
        """Call when envs have abandoned their episodes, so that `even_episodes` restarts from 0."""
        self._window.note_new_envs()

    def add(self, batch: Batch, learning_seconds: float = 0.0) -> dict[str, float]:
        """Record a batch, and return a row for the log."""
        self.iterations += 1
        self.steps += batch.steps
        self.episodes += len(batch.episodes)
        self.restarts += len(batch.failures)
        self.seconds, self._lag = time.perf_counter() - self._started, batch.lag
        for name, seconds in (batch.seconds | {"learning": learning_seconds}).items():
            self.spent[name] += seconds
        self._window.add(batch)
        return self.row()

    def row(self) -> dict[str, float]:
        """The means are NaN until an episode has ended."""
        stats = self._window.stats
        return {
            "iteration": self.iterations,
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            "even_episodes": self._window.even_count,
            **{name: self._info_mean(key) for key, name in self._columns.items()},
            "return_mean": _mean(stats["return"]),
            "length_mean": _mean(stats["length"]),
            "lag": self._lag,
            "restarts": self.restarts,
            **{f"{name}_seconds": seconds for name, seconds in self.spent.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._COUNTERS} | {"recent": self._window.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._COUNTERS:
            setattr(self, name, state[name])
        self._window.load(state["recent"], lambda entry: Episode(*entry, 0, 0))  # type: ignore[call-arg]
        stats = self._window.stats
        self.info_keys_seen = {key for key in self._columns if not np.isnan(stats[f"info {key}"]).all()}
        self.restart_clock()

    def _stats_of(self, episodes: Sequence[Episode]) -> EpisodeStats:
        stats = {"return": column(episodes, "total_reward"), "length": column(episodes, "length")}
        for key in self._columns:
            values, is_number = _info_values(key, episodes)
            stats[f"info {key}"], stats[f"is amount {key}"] = values, is_number
            if key not in self.info_keys_seen and not np.isnan(values).all():
                self.info_keys_seen.add(key)
        return stats

    def _info_mean(self, key: str) -> float:
        """The mean over episodes with the key. A missing flag counts as 0: envs often omit false ones."""
        values, is_number = self._window.stats[f"info {key}"], self._window.stats[f"is amount {key}"]
        present = values[values == values]
        is_flag = key in metrics.SUCCESS_KEYS or (len(present) and not np.count_nonzero(is_number == 1))
        return _mean(present, len(values) if is_flag else None)


def _info_values(key: str, episodes: Sequence[Episode]) -> tuple[Array, Array]:
    """Returns each episode's value of `key` (NaN unless finite), and which are numbers rather than bools."""
    if not isinstance(episodes, EpisodeTable):
        numbers = [metrics.numbers_in({key: each.info.get(key)}).get(key) for each in episodes]
        is_number = [not isinstance(value, bool | None) for value in numbers]
        return np.array(numbers, np.float64), np.array(is_number, bool)
    values, is_present = episodes.info.get(key, np.zeros((2, len(episodes)), bool))
    is_present = is_present & np.isfinite(values)
    return np.where(is_present, values.astype(np.float64), math.nan), is_present & (values.dtype != bool)


def _mean(values: Array, count: int | None = None) -> float:
    count = len(values) if count is None else count
    return float(np.add.reduce(values)) / count if count else math.nan
