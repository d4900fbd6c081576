"""Curriculum learning: easier stages that a run trains on before the real task."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.agents import NetworkAgent
from rlkit.buffers import Batch, Episode, EpisodeTable
from rlkit.config.run import checked_stages
from rlkit.errors import UsageError, warn
from rlkit.evaluation.metrics import SUCCESS_KEYS
from rlkit.runners.learner import Learner
from rlkit.runners.tracker import WINDOW, EpisodeStats, EpisodeWindow
from rlkit.samplers import Sampler
from rlkit.samplers.overrides import StageArgs
from rlkit.system.working_folder import WorkingFolder


class Curriculum:
    """Steps through stages, each of which overrides some of the sampler's `env_args`.

    A stage ends after its `steps` or when its recent episodes reach its `success_rate`, whichever comes
    first. After the last stage nothing is overridden.
    """

    def __init__(
        self,
        sampler: Sampler,
        stages: Sequence[Mapping[str, object]],
        *,
        agent: NetworkAgent | None = None,
        learner: Learner | None = None,
    ) -> None:
        """Given an `agent` that scores candidates, the stages may differ in their number.

        `Runner` passes its `learner`, so that the overrides reach the samplers of all ranks.
        """
        self._envs, self._stages = learner or sampler, checked_stages("stages", stages)
        sampler.source.pick = agent.pick if agent else None
        for number, stage in enumerate(self._stages if sampler.may_probe else (), 1):
            with WorkingFolder().active():
                spec = sampler.source.with_args(stage["env_args"]).probe()
            if difference := agent.misfit(spec) if agent else sampler.spec.difference(spec):
                raise UsageError(f"One agent must fit every stage, but in stage {number} {difference}.")
            if spec.game != sampler.spec.game:
                raise UsageError(f"Every stage must have the same agents, but stage {number} has others.")
        self._enter(0)

    @property
    def is_over(self) -> bool:
        """Whether all stages have been passed, so that the envs are the run's own task."""
        return self.stage >= len(self._stages)

    def add(self, batch: Batch) -> dict[str, float]:
        """Call after each update. Advances the stage if it is over, and returns the batch's stage to log."""
        self._steps += batch.steps
        self._window.add(batch)
        row = {"stage": self.stage + 1.0}
        if not self.is_over and self._has_passed(self._stages[self.stage]):
            self._enter(self.stage + 1)
        return row

    def note_new_envs(self) -> None:
        self._window.note_new_envs()

    def judged(self, row: Mapping[str, float]) -> Mapping[str, float]:
        """Returns `row`, with a NaN `return_mean` until a full window of the real task's episodes has ended.

        Returns from an easier stage must not select the best checkpoint or meet a target return.
        """
        is_real_task = self.is_over and self._window.even_count >= WINDOW
        return row if is_real_task else {**row, "return_mean": math.nan}

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "steps": self._steps, "successes": self._window.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._enter(state["stage"])
        self._steps = state["steps"]
        self._window.load(state["successes"], _episode_with)

    def _has_passed(self, stage: Mapping[str, Any]) -> bool:
        if self._steps >= stage.get("steps", math.inf):
            return True
        if "success_rate" not in stage or self._window.even_count < WINDOW:
            return False
        successes = self._window.stats["success"]
        if np.isnan(successes).all():
            warn(f"Stage {self.stage + 1} waits for a success rate, but no info has had the key success.")
        return bool(np.count_nonzero(successes == 1) / len(successes) >= stage["success_rate"])

    def _enter(self, stage: int) -> None:
        self.stage, self._steps = stage, 0
        self._window = EpisodeWindow(_successes_of)
        self._envs.override_env_args(StageArgs({} if self.is_over else self._stages[stage]["env_args"]))


def _successes_of(episodes: Sequence[Episode]) -> EpisodeStats:
    """Each episode's success (1 or 0), from the first success key in its info. NaN if there is none."""
    successes = np.full(len(episodes), math.nan)
    for key in reversed(SUCCESS_KEYS):
        if not isinstance(episodes, EpisodeTable):
            indices = [i for i, episode in enumerate(episodes) if key in episode.info]
            successes[indices] = [bool(episodes[i].info[key]) for i in indices]
        elif key in episodes.info:
            values, is_present = episodes.info[key]
            successes = np.where(is_present, values != 0, successes)
    return {"success": successes}


def _episode_with(success: bool | None) -> Episode:
    return Episode(0.0, 0, {} if success is None else {"success": success}, 0, 0)
