"""Runs any rlkit configuration as a Ray Tune trial."""

import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlkit import checks
from rlkit.checkpoints import store
from rlkit.config.tables import resolve
from rlkit.errors import UsageError
from rlkit.runners import Runner
from rlkit.runners.assembly import assembled
from rlkit.runners.run_paths import CONFIG, PROGRESS
from rlkit.system import files

_Base: Any = checks.extra("ray.tune", '"ray[tune]"').Trainable


class Trainable(_Base):  # type: ignore[misc]
    """A trial's config has the keys of config.toml, and `steps_per_iteration` (default 5,000).

    It reports the log's last row, and is done after `steps` if that is set. Each of its checkpoints is a
    run folder, which `load_policy` and `rlkit resume` accept.
    """

    def setup(self, config: dict[str, object]) -> None:
        config = dict(config)
        self._steps_per_iteration = checks.count(
            "steps_per_iteration", config.pop("steps_per_iteration", 5000)
        )
        self._algorithm, self._run = resolve(config)
        if self._run.iterations or self._run.max_seconds or self._run.target_return is not None:
            raise UsageError("Of a run's limits, a trial takes only steps. Give the rest to Tune, as stop=.")
        if self._run.tensorboard:
            raise UsageError(
                "A trial's run folder is temporary. Leave out tensorboard, and use Tune's own logs."
            )
        if self._steps_per_iteration % (self._run.eval_every_steps or 1):
            raise UsageError(
                "Tune needs its metric at every iteration, so eval_every_steps must divide "
                f"steps_per_iteration, which is {self._steps_per_iteration:,}."
            )
        if (resources := self.trial_resources) and not resources.required_resources.get("GPU"):
            if self._run.device.startswith("cuda"):
                raise UsageError(
                    f"The device is {self._run.device}, but the trial asked Tune for no GPU. "
                    'Use tune.with_resources(Trainable, {"cpu": 1, "gpu": 1}), or a share such as 0.25.'
                )
            # Ray leaves every GPU visible to a trial that asks for none, so all would use GPU 0.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Tune changes to the trial's folder, but the user's paths and modules are in the original one.
        if os.path.isdir(started_in := os.environ.get("TUNE_ORIG_WORKING_DIR", "")):
            os.chdir(started_in)
        self._stack, self._row = ExitStack(), dict[str, float]()
        self._runner: Runner | None = None

    def log(self, row: Mapping[str, float]) -> None:
        self._row |= row  # merge, so that a short last iteration keeps the previous evaluation

    def step(self) -> dict[str, float]:
        runner, total = self._runner or self._open(None), self._run.steps
        goal = (runner.sampler.steps // self._steps_per_iteration + 1) * self._steps_per_iteration
        runner.config_entries["steps"] = total
        runner.train(min(goal, total or goal))
        done = bool(total and runner.sampler.steps >= total)
        result = {key: float(value) for key, value in self._row.items()}
        if not result.get("even_episodes"):  # only short episodes have ended so far, a biased sample
            result["return_mean"] = math.nan
        return result | {"done": done}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        assert self._runner
        assert self._runner.run_dir
        run = self._runner.run_dir
        newest = store.listed(run / store.FOLDER)[-1]
        shutil.copytree(newest, Path(checkpoint_dir, store.FOLDER, newest.name), copy_function=files.link)
        for name in (CONFIG, PROGRESS):
            shutil.copy(run / name, checkpoint_dir)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self._open(checkpoint_dir)

    def cleanup(self) -> None:
        self._stack.close()

    def _open(self, saved: str | None) -> Runner:
        self._stack.close()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rlkit-trial-"))
        if saved:
            shutil.copytree(saved, folder, dirs_exist_ok=True)
        parts = assembled(self._algorithm, self._run, folder, resume=bool(saved), quiet=True, loggers=[self])
        self._runner = self._stack.enter_context(parts)
        return self._runner
