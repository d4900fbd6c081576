"""Loggers that write rows of metrics to a CSV file, TensorBoard and the screen."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlkit import checks
from rlkit.errors import warn
from rlkit.output import TolerantStream, tolerant_output
from rlkit.runners import log_file
from rlkit.runners.folder_lock import following
from rlkit.system import files

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Logger(Protocol):
    """Takes a run's rows. Only `log` is required, and `Runner` calls the other two if they exist.

    - `start(config, run_dir)` is called at the start of each `train()`, with the nested dict of config.toml
      and the run folder's `Path`.
    - `log(row)` is called after each batch. `row["steps"]` is the clock, a value may be NaN, and some
      columns, such as an evaluation's, are only in some rows.
    - `close()` is called however training ends. A later `train()` starts the same logger again.
    """

    def log(self, row: Mapping[str, float]) -> None: ...


def is_a_logger(value: object) -> bool:
    return hasattr(value, "log") and not isinstance(value, type)


class CsvLogger:
    """Appends each row immediately, so a crash loses none. NaN is an empty cell; a new key adds a column.

    Rows are queued in a second file while the log is locked, and in memory while the disk is full. If the log
    is inside an open `RunFolder`, it follows that folder when it moves.
    """

    def __init__(self, path: files.PathLike) -> None:
        self._locate = following(path)
        self._locate().parent.mkdir(parents=True, exist_ok=True)
        self._log_appender, self._waiting_appender = log_file.Appender(), log_file.Appender()
        self._unwritten: list[dict[str, float]] = []
        self._unwritten_columns: dict[str, float] = {}
        self._is_failing = False

    def log(self, row: Mapping[str, float]) -> None:
        """Append the row to the file."""
        self._unwritten.append({log_file.as_csv_text(key): float(value) for key, value in row.items()})
        self._unwritten_columns |= self._unwritten[-1]
        try:
            path = self._locate()
            self._merge_waiting_rows(path)
            self._write(self._log_appender, path)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                warn(f"Cannot write the log ({error}). Training goes on, and its rows are added later.")
            self._is_failing = True
            with suppress(OSError):
                self._write(self._waiting_appender, _waiting_path(self._locate()))

    def cut_after(self, steps: int) -> None:
        """Move the rows after step `steps`, and a half-written last row, to a backup file."""
        self._merge_waiting_rows(path := self._locate())
        if path.exists():
            log_file.mend(path, steps)

    def _write(self, appender: log_file.Appender, path: Path) -> None:
        appender.append(path, self._unwritten_columns, self._unwritten)
        self._unwritten, self._unwritten_columns = [], {}

    def _merge_waiting_rows(self, path: Path) -> None:
        if (waiting := _waiting_path(path)).exists():
            if path.exists():
                path.open("ab").close()  # fails early while the log is still locked
            if columns := log_file.mend(waiting):
                self._log_appender.append(path, columns, log_file.read_rows(waiting))
            waiting.unlink(missing_ok=True)


def _waiting_path(log: Path) -> Path:
    return log.with_stem(f"{log.stem}_waiting")


class TensorBoardLogger:
    """Writes each metric against `steps`. `after` hides what an earlier process logged after that step.

    If `folder` is inside an open `RunFolder`, it follows that folder when it moves.
    """

    def __init__(self, folder: files.PathLike, after: int | None = None) -> None:
        self._new_writer = checks.extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._locate = following(folder)
        self._folder = self._locate()
        self._writer: SummaryWriter | None = self._new_writer(
            str(self._folder), purge_step=None if after is None else after + 1
        )

    def log(self, row: Mapping[str, float]) -> None:
        """Write each value that is not NaN, at `row["steps"]`."""
        try:
            # A SummaryWriter reopens its file by name for each event, so it cannot follow a moved folder.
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
        """Flush and close the event file."""
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError):
                writer.close()


class ProgressBar:
    """Shows a `Tracker`'s rows, and the latest evaluation's mean return, in a `with` block.

    It draws a bar on a terminal or in a notebook, and elsewhere prints a line every few seconds.
    """

    def __init__(self, steps: int | None = None, console: Console | None = None) -> None:
        self._total = steps
        self._console = console or Console()
        with tolerant_output():
            # By default, rich exits the process on a closed pipe.
            if not isinstance(stream := self._console.file, TolerantStream):
                self._console.file = TolerantStream(stream)  # type: ignore[assignment]
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        self._is_in_notebook = self._console.is_jupyter and not self._console.quiet
        self._bar = (
            Progress(*columns, console=self._console, auto_refresh=False)
            if self._console.is_interactive or self._is_in_notebook
            else None
        )
        self._period = 0.2 if self._bar else 5.0
        self._shown_at = -math.inf
        self._unshown: Mapping[str, float] | None = None
        self._evaluation = math.nan

    def __enter__(self) -> "ProgressBar":
        self._stack = ExitStack()
        self._stack.enter_context(tolerant_output())
        if self._bar:
            self._task = self._bar.add_task("starting", total=self._total)
            self._redraw = self._start_drawing(self._bar)
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._unshown:
                self._show(self._unshown)

    def log(self, row: Mapping[str, float]) -> None:
        """Show the row, unless another was shown a moment ago. The last row is always shown."""
        self._unshown = row
        if not math.isnan(evaluation := row.get("eval_return_mean", math.nan)):
            self._evaluation = evaluation
        if time.monotonic() - self._shown_at >= self._period:
            self._show(row)

    def _start_drawing(self, bar: Progress) -> Callable[[], None]:
        """Draws the bar, and returns a function that draws it again in the same place."""
        if not self._is_in_notebook:
            return self._stack.enter_context(bar).refresh
        # rich's own live display needs ipywidgets in a notebook.
        display = checks.extra("IPython.display", "ipython").display
        output = display(bar.make_tasks_table(bar.tasks), display_id=True)
        return lambda: output.update(bar.make_tasks_table(bar.tasks))

    def _show(self, row: Mapping[str, float]) -> None:
        self._shown_at, self._unshown = time.monotonic(), None
        steps, rate, mean = row["steps"], row["steps_per_second"], row["return_mean"]
        parts = [
            f"{steps:,} steps",
            f"return {'-' if math.isnan(mean) else f'{mean:.2f}'}",
            *([] if math.isnan(self._evaluation) else [f"eval {self._evaluation:.2f}"]),
            f"{rate:,.0f} steps/s",
        ]
        parts += [f"stage {row['stage']:.0f}"] if "stage" in row else []
        if self._total and rate:
            seconds = min(max(0, self._total - steps) / rate, timedelta.max.days)
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        if self._bar:
            self._bar.update(self._task, completed=steps, description=" | ".join(parts))
            self._redraw()
        else:
            with tolerant_output():
                self._console.out(" | ".join(parts), highlight=False)
