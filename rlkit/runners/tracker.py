"""The running figures of a run."""

import time
from collections import deque
from statistics import fmean

from rlkit.buffers import Batch


class Tracker:
    """Counts batches, and averages the last `window` episodes, or all of a batch's if it has more."""

    def __init__(self, window: int = 100) -> None:
        self.iterations = self.steps = self.episodes = 0
        self._window = window
        self._recent: deque[tuple[float, int]] = deque()
        self.seconds = 0.0
        self.spent = dict.fromkeys(("env", "inference", "learning", "waiting"), 0.0)
        """Seconds so far. Outside serial mode they overlap, so they do not add up to `seconds`."""
        self._lag = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last batch out of `seconds`."""
        self._started = time.perf_counter() - self.seconds

    def add(self, batch: Batch, learning_seconds: float = 0.0) -> dict[str, float]:
        """Take in a batch, and give a row for the log."""
        self.iterations += 1
        self.steps += batch.steps
        self.episodes += len(batch.episodes)
        self.seconds = time.perf_counter() - self._started
        self._lag = batch.lag
        for name, seconds in (batch.seconds | {"learning": learning_seconds}).items():
            self.spent[name] += seconds
        if batch.episodes:
            self._recent.extend((episode.total_reward, episode.length) for episode in batch.episodes)
            while len(self._recent) > max(self._window, len(batch.episodes)):
                self._recent.popleft()
        return self.row()

    def row(self) -> dict[str, float]:
        """The means are NaN until an episode has ended."""
        returns, lengths = zip(*self._recent or [(float("nan"), float("nan"))], strict=True)
        return {
            "iteration": self.iterations,
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            "return_mean": fmean(returns),
            "length_mean": fmean(lengths),
            "lag": self._lag,
            **{f"{name}_seconds": seconds for name, seconds in self.spent.items()},
        }
