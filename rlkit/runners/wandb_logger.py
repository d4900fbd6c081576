"""Logging to Weights & Biases."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from rlkit import checks
from rlkit.errors import UsageError
from rlkit.runners.service_logger import Connection, Point, RunId, ServiceLogger

if TYPE_CHECKING:
    from wandb import Run


def import_wandb() -> ModuleType:
    """Imports wandb without its error reports, analytics and probing of the machine, unless they are set."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_X_DISABLE_MACHINE_INFO", "true")  # it may ask a cloud's metadata address
    checks.extra("wandb.sdk", "wandb")  # a folder of logs named wandb would pass for the bare package
    return checks.extra("wandb", "wandb")


class WandbLogger(ServiceLogger):
    """Logs the config, and each column against `steps`, to Weights & Biases.

    A resumed run continues the same W&B run. If you have called `wandb.init` yourself, your run is used and
    left open. A failure of the service is a warning, and training goes on.

    Args:
        project: the W&B project. Default: W&B's own choice, such as `WANDB_PROJECT`.
        rows_per_second: faster rows are thinned to this rate, column by column. `math.inf` sends them all.
        init_options: passed to `wandb.init`. `name` defaults to the run folder's, and `dir` to that folder.
    """

    _SERVICE, _ID_FILE = "Weights & Biases", "wandb_id.txt"

    def __init__(
        self, project: str | None = None, *, rows_per_second: float = 5.0, **init_options: object
    ) -> None:
        super().__init__(rows_per_second)
        self._wandb = import_wandb()
        known = [*inspect.signature(self._wandb.init).parameters, "rows_per_second"]
        checks.known("option of WandbLogger", init_options, known)
        if project is not None:
            try:
                self._wandb.Settings(project=checks.text("project", project))
            except self._wandb.Error as error:
                raise UsageError(str(error)) from None
        self._options = {"project": project, **init_options}

    def _connect(self, config: Mapping[str, object], run_dir: Path, run_id: RunId) -> Connection:
        users_run: Run | None = self._wandb.run
        run = users_run or self._wandb.init(**self._init_options(run_dir, run_id.saved))
        return _WandbRun(run, config, run_id, is_ours=users_run is None)

    def _init_options(self, run_dir: Path, saved_id: str | None) -> dict[str, object]:
        options = dict(self._options)
        if "WANDB_DIR" not in os.environ:
            options.setdefault("dir", run_dir)
        if saved_id and options.get("id") in (None, saved_id):
            return options | {"id": saved_id, "resume": "allow", "resume_from": None, "fork_from": None}
        if "WANDB_NAME" not in os.environ:
            options.setdefault("name", run_dir.name)
        return options


class _WandbRun:
    def __init__(self, run: "Run", config: Mapping[str, object], run_id: RunId, is_ours: bool) -> None:
        self._run, self._config, self._run_id, self._is_ours = run, dict(config), run_id, is_ours
        self._is_recorded = False
        self._columns = {"steps"}

    def send(self, points: Sequence[Point]) -> None:
        if not self._is_recorded:
            self._run_id.save(self._run.id)
            self._run.config.update(self._config, allow_val_change=True)  # type: ignore[no-untyped-call]
            self._is_recorded = True
        for point in points:
            # W&B drops rows whose own step goes back, as after a resume, so `steps` is a metric instead.
            for name in point.values.keys() - self._columns:
                self._columns.add(name)
                if "*" not in name:  # W&B would read it as a pattern
                    self._run.define_metric(name, step_metric="steps")
            self._run.log({**point.values, "steps": point.steps})

    def finish(self) -> None:
        if self._is_ours:
            self._run.finish()
