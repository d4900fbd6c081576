"""The running figures of a run."""

import time
from collections.abc import Sequence
from typing import Any

from rlkit.buffers import Batch, Episode
from rlkit.evaluation import metrics
from rlkit.runners.latest import WINDOW, LatestEpisodes


class Tracker:
    """Counts batches, and averages the latest `window` episodes or more, equally many from each env.

    Each of `info_keys` is read from an episode's last info, and gets a mean of its own.
    """

    _COUNTERS = ("iterations", "steps", "episodes", "restarts", "seconds", "spent")

    def __init__(self, window: int = WINDOW, info_keys: Sequence[str] = ()) -> None:
        self.iterations = self.steps = self.episodes = self.restarts = self._lag = 0
        self._info_keys, self._recent = info_keys, LatestEpisodes(self._figures_of, window)
        self.seconds = 0.0
        self.info_keys_seen: set[str] = set()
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
        returns, lengths, infos = zip(*kept, strict=True) if (kept := self._recent.kept) else ((), (), ())
        return {
            "iteration": self.iterations,
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            "even_episodes": self._recent.even_count,
            **{
                f"{metrics.label(key)}_mean": metrics.mean(metrics.values_of(key, infos))
                for key in self._info_keys
            },
            "return_mean": metrics.mean(returns),
            "length_mean": metrics.mean(lengths),
            "lag": self._lag,
            "restarts": self.restarts,
            **{f"{name}_seconds": seconds for name, seconds in self.spent.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._COUNTERS} | {"recent": self._recent.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._COUNTERS:
            setattr(self, name, state[name])
        self._recent.load(state["recent"])
        self.info_keys_seen = {key for *_, info in self._recent.kept for key in info}
        self.restart_clock()

    def _figures_of(self, episode: Episode) -> list[Any]:
        chosen = {key: episode.info[key] for key in self._info_keys if key in episode.info}
        self.info_keys_seen.update(numbers := metrics.numbers_in(chosen))
        return [episode.total_reward, episode.length, numbers]
