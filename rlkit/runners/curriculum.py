"""Easier forms of the task, which a run passes through before its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.buffers import Batch, Episode, EpisodeTable
from rlkit.config.run import checked_stages
from rlkit.errors import UsageError, warn
from rlkit.evaluation.metrics import SUCCESS_KEYS
from rlkit.runners.learner import Learner
from rlkit.runners.tracker import WINDOW, EpisodeWindow, Figures
from rlkit.samplers import Sampler
from rlkit.samplers.overrides import StageArgs
from rlkit.system.working_folder import WorkingFolder


class Curriculum:
    """Each stage overrides some of the sampler's `env_args`. It ends after its `steps`, or once its latest
    episodes reach its `success_rate`, whichever is first. After the last stage nothing is overridden."""

    def __init__(
        self, sampler: Sampler, stages: Sequence[Mapping[str, Any]], *, learner: Learner | None = None
    ) -> None:
        """The stock runner passes its `learner`, which reaches the samplers of all ranks."""
        self._envs, self._stages = learner or sampler, checked_stages("stages", stages)
        for number, stage in enumerate(self._stages if sampler.may_probe else (), 1):
            with WorkingFolder().active():
                spec = sampler.source.with_args(stage["env_args"]).probe()
            if difference := sampler.spec.difference(spec):
                raise UsageError(f"One agent must fit every stage, but in stage {number} {difference}.")
        self._enter(0)

    @property
    def is_over(self) -> bool:
        return self.stage >= len(self._stages)

    def add(self, batch: Batch) -> dict[str, float]:
        """Call after each update. Moves on if it is time, and gives the batch's stage for the log."""
        self._steps += batch.steps
        self._successes.add(batch)
        row = {"stage": self.stage + 1.0}
        if not self.is_over and self._has_passed(self._stages[self.stage]):
            self._enter(self.stage + 1)
        return row

    def note_new_envs(self) -> None:
        self._successes.note_new_envs()

    def judged(self, row: Mapping[str, float]) -> Mapping[str, float]:
        """`row`, with no mean return while that holds easier episodes: it is no best, and meets no target."""
        is_own = self.is_over and self._successes.even_count >= WINDOW
        return row if is_own else {**row, "return_mean": math.nan}

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "steps": self._steps, "successes": self._successes.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._enter(state["stage"])
        self._steps = state["steps"]
        self._successes.load(state["successes"], _episode_with)

    def _has_passed(self, stage: Mapping[str, Any]) -> bool:
        if self._steps >= stage.get("steps", math.inf):
            return True
        if "success_rate" not in stage or self._successes.even_count < WINDOW:
            return False
        latest = self._successes.kept["success"]
        if np.isnan(latest).all():
            warn(f"Stage {self.stage + 1} waits for a success rate, but no info has had the key success.")
        return bool(np.count_nonzero(latest == 1) / len(latest) >= stage["success_rate"])

    def _enter(self, stage: int) -> None:
        self.stage, self._steps = stage, 0
        self._successes = EpisodeWindow(_successes_of)
        self._envs.override_env_args(StageArgs({} if self.is_over else self._stages[stage]["env_args"]))


def _successes_of(episodes: Sequence[Episode]) -> Figures:
    """1 or 0, by the first of the keys that an episode's info has. NaN if it has none."""
    found = np.full(len(episodes), math.nan)
    for key in reversed(SUCCESS_KEYS):
        if not isinstance(episodes, EpisodeTable):
            given = [i for i, episode in enumerate(episodes) if key in episode.info]
            found[given] = [bool(episodes[i].info[key]) for i in given]
        elif key in episodes.info:
            values, is_given = episodes.info[key]
            found = np.where(is_given, values != 0, found)
    return {"success": found}


def _episode_with(success: bool | None) -> Episode:
    return Episode(0.0, 0, {} if success is None else {"success": success}, 0, 0)
