"""Where rows of figures go: a CSV file, TensorBoard and the screen."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlkit import checks
from rlkit.errors import warn
from rlkit.output import TolerantStream, tolerant_output
from rlkit.runners import log_file
from rlkit.runners.folder_lock import following
from rlkit.system import files


class Logger(Protocol):
    def log(self, row: Mapping[str, float]) -> None: ...


class CsvLogger:
    """Appends each row at once, so a crash loses none. NaN is an empty cell, and a new key a new column.

    While the file is locked, rows wait in a file beside it, and while the disk is full, in memory.
    In the folder of an open `RunFolder`, it goes wherever that run does.
    """

    def __init__(self, path: files.PathLike) -> None:
        self._locate = following(path)
        self._locate().parent.mkdir(parents=True, exist_ok=True)
        self._to_log, self._to_waiting = log_file.Appender(), log_file.Appender()
        self._unwritten: list[dict[str, float]] = []
        self._unwritten_columns: dict[str, float] = {}
        self._is_failing = False

    def log(self, row: Mapping[str, float]) -> None:
        self._unwritten.append({log_file.as_csv_text(key): float(value) for key, value in row.items()})
        self._unwritten_columns |= self._unwritten[-1]
        try:
            path = self._locate()
            self._catch_up(path)
            self._write(self._to_log, path)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                warn(f"Cannot write the log ({error}). Training goes on, and its rows are added later.")
            self._is_failing = True
            with suppress(OSError):
                self._write(self._to_waiting, _waiting_room(self._locate()))

    def cut_after(self, steps: int) -> None:
        """Move the rows past this step, and a last one that was left half written, to a file beside it."""
        self._catch_up(path := self._locate())
        if path.exists():
            log_file.mend(path, steps)

    def _write(self, appender: log_file.Appender, path: Path) -> None:
        appender.append(path, self._unwritten_columns, self._unwritten)
        self._unwritten, self._unwritten_columns = [], {}

    def _catch_up(self, path: Path) -> None:
        if (waiting := _waiting_room(path)).exists():
            if path.exists():
                path.open("ab").close()  # fails at once for as long as the log is locked
            if columns := log_file.mend(waiting):
                self._to_log.append(path, columns, log_file.read_rows(waiting))
            waiting.unlink(missing_ok=True)


def _waiting_room(log: Path) -> Path:
    return log.with_stem(f"{log.stem}_waiting")


class TensorBoardLogger:
    """Writes each figure against `steps`. `after` hides what an earlier process logged past that step.

    In the folder of an open `RunFolder`, it goes wherever that run does.
    """

    def __init__(self, folder: files.PathLike, after: int | None = None) -> None:
        self._new_writer = checks.extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._locate = following(folder)
        self._folder = self._locate()
        self._writer: Any = self._new_writer(
            str(self._folder), purge_step=None if after is None else after + 1
        )

    def log(self, row: Mapping[str, float]) -> None:
        try:
            # A writer opens its file by name for each event, so it cannot follow by itself.
            if (folder := self._locate()) != self._folder or not folder.is_dir() or not self._writer:
                self.close()
                self._folder, self._writer = folder, self._new_writer(str(folder))
            for key, value in row.items():
                if not math.isnan(value):
                    self._writer.add_scalar(key, value, row["steps"])
        except OSError as error:
            if self._writer:
                warn(f"Cannot write for TensorBoard ({error}). Training goes on.")
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError):
                writer.close()


class ProgressBar:
    """Shows a `Tracker`'s rows in a `with` block: a bar on a terminal, else a line every few seconds."""

    def __init__(self, steps: int | None = None, console: Console | None = None) -> None:
        self._total = steps
        self._console = console or Console()
        with tolerant_output():
            # Left alone, rich exits on a closed pipe.
            if not isinstance(own_file := self._console.file, TolerantStream):
                self._console.file = TolerantStream(own_file)  # type: ignore[assignment]
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        self._bar = (
            Progress(*columns, console=self._console, auto_refresh=False)
            if self._console.is_interactive
            else None
        )
        self._period = 0.2 if self._bar else 5.0
        self._shown_at = -math.inf
        self._unshown: Mapping[str, float] | None = None

    def __enter__(self) -> "ProgressBar":
        self._stack = ExitStack()
        self._stack.enter_context(tolerant_output())
        if self._bar:
            self._task = self._bar.add_task("starting", total=self._total)
            self._stack.enter_context(self._bar)
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._unshown:
                self._show(self._unshown)

    def log(self, row: Mapping[str, float]) -> None:
        self._unshown = row
        if time.monotonic() - self._shown_at >= self._period:
            self._show(row)

    def _show(self, row: Mapping[str, float]) -> None:
        self._shown_at, self._unshown = time.monotonic(), None
        steps, rate, mean = row["steps"], row["steps_per_second"], row["return_mean"]
        parts = [
            f"{steps:,} steps",
            f"return {'-' if math.isnan(mean) else f'{mean:.2f}'}",
            f"{rate:,.0f} steps/s",
        ]
        parts += [f"stage {row['stage']:.0f}"] if "stage" in row else []
        if self._total and rate:
            seconds = min(max(0, self._total - steps) / rate, timedelta.max.days)
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        if self._bar:
            self._bar.update(self._task, completed=steps, description=" | ".join(parts), refresh=True)
        else:
            with tolerant_output():
                self._console.out(" | ".join(parts), highlight=False)
