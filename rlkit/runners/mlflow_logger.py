"""Logging to MLflow."""

import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from rlkit import checks
from rlkit.errors import UsageError
from rlkit.runners.service_logger import Connection, Point, RunId, ServiceLogger

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# What MLflow accepts on every platform. Names may be 250 long, which leaves room for `_LATEST`.
_NAME = re.compile(r"(?!\.\.)([\w.\- ]*[\w\-]/)*[\w.\- ]*[\w\-]")
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 240, 6000
_LATEST = "latest."


def import_mlflow() -> ModuleType:
    """Imports mlflow with its usage telemetry off, unless the user has chosen otherwise."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # the import itself starts the telemetry
    return checks.extra("mlflow", "mlflow-skinny sqlalchemy alembic")


class MlflowLogger(ServiceLogger):
    """Logs the config as params, and each column as a metric against `steps`, to MLflow.

    A resumed run continues the same MLflow run. Params cannot change there, so a changed setting becomes a
    tag, such as `latest.algo.lr`. If you have called `mlflow.start_run` yourself, your run is used and left
    open. A failure of the service is a warning, and training goes on.

    Args:
        experiment: the experiment that a new run goes in. It is created if need be.
        tracking_uri: the server or database. Default: MLflow's, which is `MLFLOW_TRACKING_URI` or mlflow.db.
        run_name: the name of a new run. Default: the run folder's.
        tags: tags to set on the run.
        rows_per_second: faster rows are thinned to this rate, column by column. `math.inf` sends them all.
    """

    _SERVICE, _ID_FILE = "MLflow", "mlflow_id.txt"

    @checks.keywords
    def __init__(
        self,
        experiment: str = "rlkit",
        tracking_uri: str | None = None,
        *,
        run_name: str | None = None,
        tags: Mapping[str, object] | None = None,
        rows_per_second: float = 5.0,
    ) -> None:
        super().__init__(rows_per_second)
        if not checks.text("experiment", experiment):
            raise UsageError("experiment must be a name, not empty.")
        self._experiment = experiment
        self._uri = None if tracking_uri is None else checks.text("tracking_uri", tracking_uri)
        self._run_name = None if run_name is None else checks.text("run_name", run_name)
        self._tags = checks.tags("tags", tags or {})
        self._mlflow = import_mlflow()

    def _connect(self, config: Mapping[str, object], run_dir: Path, run_id: RunId) -> Connection:
        client: MlflowClient = self._mlflow.MlflowClient(self._uri)
        # MLflow keeps the active run for each thread, so the sender's thread could not see it.
        users_run = (
            self._mlflow.active_run() if self._uri in (None, self._mlflow.get_tracking_uri()) else None
        )

        def open_run() -> "Run":
            if users_run:
                run = client.get_run(users_run.info.run_id)
            else:
                run = self._reopen(client, run_id.saved) or self._create(client, run_dir.name)
            run_id.save(run.info.run_id)
            return run

        return _MlflowRun(client, open_run, dict(_params(config)), self._tags, is_ours=users_run is None)

    def _reopen(self, client: "MlflowClient", saved_id: str | None) -> "Run | None":
        if not saved_id:
            return None
        try:
            if (run := client.get_run(saved_id)).info.lifecycle_stage == "active":
                client.update_run(saved_id, status="RUNNING")
                return run
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        self._warnings.append(f"MLflow's run {saved_id} was deleted or is elsewhere, so a new one begins.")
        return None

    def _create(self, client: "MlflowClient", default_name: str) -> "Run":
        # If another run creates the experiment at the same moment, the next attempt finds it.
        found = client.get_experiment_by_name(self._experiment)
        experiment_id = found.experiment_id if found else client.create_experiment(self._experiment)
        return client.create_run(experiment_id, run_name=self._run_name or default_name)


class _MlflowRun:
    """Opens its run on the first `send`, because MLflow retries a server that is down for minutes."""

    def __init__(
        self,
        client: "MlflowClient",
        open_run: Callable[[], "Run"],
        params: Mapping[str, str],
        tags: Mapping[str, str],
        is_ours: bool,
    ) -> None:
        self._client, self._open_run, self._is_ours = client, open_run, is_ours
        self._params, self._tags = params, tags
        self._entities = import_mlflow().entities
        self._run: Run | None = None
        self._is_recorded = False

    def send(self, points: Sequence[Point]) -> None:
        self._run = self._run or self._open_run()
        if not self._is_recorded:
            self._record_settings(self._run)
            self._is_recorded = True
        metrics = [
            self._entities.Metric(_valid_name(name), value, int(point.time * 1000), point.steps)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._run.info.run_id, metrics, synchronous=True)

    def finish(self) -> None:
        if self._run and self._is_ours:
            self._client.set_terminated(self._run.info.run_id)

    def _record_settings(self, run: "Run") -> None:
        params, tags = [], {_valid_name(name): value for name, value in self._tags.items()}
        for name, value in self._params.items():
            if name not in run.data.params:
                params.append(self._entities.Param(name, value))
            elif value != run.data.tags.get(_LATEST + name, run.data.params[name]):
                tags[_LATEST + name] = value
        run_tags = [self._entities.RunTag(*tag) for tag in tags.items()]
        self._client.log_batch(run.info.run_id, params=params, tags=run_tags, synchronous=True)


def _params(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields the settings of nested tables under dotted names, such as algo.lr."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _params(value, f"{prefix}{key}.")
        else:
            yield _valid_name(f"{prefix}{key}"), str(value)[:_MAX_VALUE_LENGTH]


@cache
def _valid_name(name: str) -> str:
    """Respells a name that MLflow would refuse. A checksum keeps names apart that differ only in symbols."""
    if len(name) <= _MAX_NAME_LENGTH and _NAME.fullmatch(name):
        return name
    words = "_".join(re.findall(r"\w+", name))[: _MAX_NAME_LENGTH - 9]
    return f"{words}_{zlib.crc32(name.encode(errors='replace')):08x}"
