"""The running figures of a run."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from rlkit.buffers import Batch
from rlkit.evaluation import metrics


class Tracker:
    """Counts batches, and averages the last `window` episodes, or all of a batch's if it has more.

    Each of `info_keys` is read from an episode's last info, and gets a mean of its own.
    """

    _COUNTERS = ("iterations", "steps", "episodes", "restarts", "seconds", "spent")

    def __init__(self, window: int = 100, info_keys: Sequence[str] = ()) -> None:
        self.iterations = self.steps = self.episodes = self.restarts = self._lag = 0
        self._window, self._info_keys = window, info_keys
        self._recent: deque[tuple[float, int, dict[str, float]]] = deque()
        self.seconds = 0.0
        self.info_keys_seen: set[str] = set()
        self.spent = dict.fromkeys(("env", "inference", "learning", "waiting"), 0.0)
        """Seconds so far. Outside serial mode they overlap, so they do not add up to `seconds`."""
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last batch out of `seconds`."""
        self._started = time.perf_counter() - self.seconds

    def add(self, batch: Batch, learning_seconds: float = 0.0) -> dict[str, float]:
        """Take in a batch, and give a row for the log."""
        self.iterations += 1
        self.steps += batch.steps
        self.episodes += len(batch.episodes)
        self.restarts += len(batch.failures)
        self.seconds, self._lag = time.perf_counter() - self._started, batch.lag
        for name, seconds in (batch.seconds | {"learning": learning_seconds}).items():
            self.spent[name] += seconds
        for episode in batch.episodes:
            chosen = {key: episode.info[key] for key in self._info_keys if key in episode.info}
            self.info_keys_seen.update(chosen)
            self._recent.append((episode.total_reward, episode.length, metrics.numbers_in(chosen)))
        while batch.episodes and len(self._recent) > max(self._window, len(batch.episodes)):
            self._recent.popleft()
        return self.row()

    def row(self) -> dict[str, float]:
        """The means are NaN until an episode has ended."""
        returns, lengths, infos = zip(*self._recent, strict=True) if self._recent else ((), (), ())
        return {
            "iteration": self.iterations,
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            **{f"{key}_mean": metrics.mean(metrics.values_of(key, infos)) for key in self._info_keys},
            "return_mean": metrics.mean(returns),
            "length_mean": metrics.mean(lengths),
            "lag": self._lag,
            "restarts": self.restarts,
            **{f"{name}_seconds": seconds for name, seconds in self.spent.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        recent = [list(episode) for episode in self._recent]
        return {name: getattr(self, name) for name in self._COUNTERS} | {"recent": recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._COUNTERS:
            setattr(self, name, state[name])
        self._recent = deque(map(tuple, state["recent"]))
        self.info_keys_seen = {key for *_, info in self._recent for key in info}
        self.restart_clock()
