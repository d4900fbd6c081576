"""The running figures of a run."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch, Episode, EpisodeTable
from rlkit.buffers.episodes import column
from rlkit.evaluation import metrics

WINDOW = 100

Figures = dict[str, Array]
"""By name, a number for each of some episodes."""


class EpisodeWindow:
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
        starts, will_start, *_ = batch.boundaries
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
        self._recent = EpisodeWindow(self._figures_of, window)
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
