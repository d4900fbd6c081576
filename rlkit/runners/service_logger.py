"""What the loggers for tracking services share: a thread that sends rows, and the run's id on disk."""

import math
import re
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from rlkit import checks
from rlkit.errors import UsageError, describe, warn
from rlkit.system import files

_PERIOD_SECONDS = 5.0
_CLOSE_TIMEOUT_SECONDS = 60.0
# How many values of each column are kept while the service is failing.
_BACKLOG = 1000
_RUN_ID = re.compile(rb"\w[\w.\-]{0,255}")


class Point(NamedTuple):
    """Some of a row's values, with its step count and the Unix time at which it was logged."""

    steps: int
    time: float
    values: Mapping[str, float]


class Connection(Protocol):
    """One run on a service. Its methods are called on the sender's thread."""

    def send(self, points: Sequence[Point]) -> None: ...

    def finish(self) -> None: ...


class RunId:
    """The id of the service's run, kept in the run folder so that a resumed run continues it."""

    def __init__(self, path: Path, add_warning: Callable[[str], None]) -> None:
        self._path, self._add_warning = path, add_warning
        self.saved = self._read() if self._path.exists() else None

    def save(self, run_id: str) -> None:
        try:
            files.replace_file(self._path, f"{run_id}\n".encode())
        except OSError as error:
            self._add_warning(f"Cannot write {self._path} ({error.strerror}), so a resume logs to a new run.")

    def _read(self) -> str:
        text = self._path.read_bytes().strip() if self._path.is_file() else b""
        if not _RUN_ID.fullmatch(text):
            raise UsageError(f"{self._path} holds no run id. Correct it, or delete it to log to a new run.")
        return text.decode()


class ServiceLogger(ABC):
    """Sends rows to a service from a thread, so that a slow or failing service cannot hold up training."""

    _SERVICE: ClassVar[str]
    _ID_FILE: ClassVar[str]

    def __init__(self, rows_per_second: float) -> None:
        self._rows_per_second = checks.limit("rows_per_second", rows_per_second)
        self._is_started = False
        self._sender: _Sender | None = None
        # The sender's thread leaves its warnings here, because `warn` swaps the process's streams.
        self._warnings: deque[str] = deque()

    def start(self, config: Mapping[str, object], run_dir: files.PathLike) -> None:
        """Begin a run on the service, or continue the one whose id is in `run_dir`, and record `config`."""
        self.close()
        folder = Path(checks.path("run_dir", run_dir)).expanduser().absolute()
        run_id = RunId(folder / self._ID_FILE, self._warnings.append)
        self._is_started = True
        try:
            connection = self._connect(config, folder, run_id)
        except Exception as error:
            warn(f"Cannot log to {self._SERVICE} ({describe(error)}). Training goes on without it.")
        else:
            self._sender = _Sender(connection, self._rows_per_second, self._note_failure)

    def log(self, row: Mapping[str, float]) -> None:
        """Queue the row's values, to be plotted against `row["steps"]`. NaNs are left out."""
        if not self._is_started:
            raise UsageError(f"Call start(config, run_dir) on a {type(self).__name__} before log(row).")
        if self._sender:
            self._sender.queue.append(Point(int(row["steps"]), time.time(), dict(row)))
        self._show_warnings()

    def close(self) -> None:
        """Send the remaining rows, and finish the service's run unless it is the user's own."""
        sender, self._sender, self._is_started = self._sender, None, False
        if sender and not sender.stop():
            warn(f"{self._SERVICE} is slow to answer, and may lack the last rows. They are in progress.csv.")
        self._show_warnings()

    @abstractmethod
    def _connect(self, config: Mapping[str, object], run_dir: Path, run_id: RunId) -> Connection: ...

    def _note_failure(self, error: Exception) -> None:
        self._warnings.append(
            f"Cannot log to {self._SERVICE} ({describe(error)}). Training goes on, and progress.csv is whole."
        )

    def _show_warnings(self) -> None:
        while self._warnings:
            warn(self._warnings.popleft())


class _Sender:
    """Sends the queued points every few seconds. Those that fail are sent again with the next ones."""

    def __init__(
        self, connection: Connection, rows_per_second: float, on_failure: Callable[[Exception], None]
    ) -> None:
        self.queue: deque[Point] = deque()
        self._connection, self._rows_per_second, self._on_failure = connection, rows_per_second, on_failure
        self._unsent: list[Point] = []
        self._is_failing = False
        self._taken_at = time.monotonic()
        self._is_stopping = threading.Event()
        # A daemon, so that a service that never answers cannot keep Python from exiting.
        self._thread = threading.Thread(target=self._run, name="rlkit-log", daemon=True)
        self._thread.start()

    def stop(self) -> bool:
        """Returns whether the thread ended in time."""
        self._is_stopping.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        return not self._thread.is_alive()

    def _run(self) -> None:
        self._try(self._send)  # the run should appear on the service before its first rows
        is_last = False
        while not is_last:
            is_last = self._is_stopping.wait(_PERIOD_SECONDS)
            self._try(self._send)
        self._try(self._connection.finish)

    def _send(self) -> None:
        since, self._taken_at = self._taken_at, time.monotonic()
        new = [self.queue.popleft() for _ in range(len(self.queue))]
        limit = self._rows_per_second * max(self._taken_at - since, _PERIOD_SECONDS)
        self._unsent = thinned(self._unsent, _BACKLOG) + thinned(new, limit)
        self._connection.send(self._unsent)
        self._unsent, self._is_failing = [], False

    def _try(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self._is_failing:
                self._on_failure(error)
            self._is_failing = True


def thinned(points: Sequence[Point], limit: float) -> list[Point]:
    """Drops NaNs, and keeps at most `limit` evenly spaced values of each column, always with its last.

    Each column is thinned separately, so that a rare one, such as an evaluation's, loses nothing.
    """
    indices: defaultdict[str, list[int]] = defaultdict(list)
    for i, point in enumerate(points):
        for name, value in point.values.items():
            if not math.isnan(value):
                indices[name].append(i)
    kept: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for name, column in indices.items():
        for i in column[:: -max(1, math.ceil(len(column) / limit))]:
            kept[i][name] = float(points[i].values[name])
    return [points[i]._replace(values=kept[i]) for i in sorted(kept)]
