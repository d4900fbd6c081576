"""Where rows of figures go: a CSV file, TensorBoard and the screen."""

import csv
import math
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlkit import checks
from rlkit.system import files


class Logger(Protocol):
    def log(self, row: Mapping[str, float]) -> None: ...


class CsvLogger:
    """Appends each row at once, so a crash loses none. NaN is an empty cell, and a new key a new column."""

    def __init__(self, path: files.PathLike) -> None:
        self._path = Path(path)
        self._columns = next(iter(self._read()), [])

    def log(self, row: Mapping[str, float]) -> None:
        cells = {
            files.as_csv_text(key): "" if math.isnan(value) else f"{value:.12g}" for key, value in row.items()
        }
        if new := [key for key in cells if key not in self._columns]:
            self._columns += new
            widened = [line + [""] * len(new) for line in self._read()[1:]]
            files.replace_file(self._path, files.csv_bytes([self._columns, *widened]))
        with self._path.open("ab") as file:
            file.write(files.csv_bytes([[cells.get(key, "") for key in self._columns]]))

    def cut_after(self, steps: int) -> None:
        """Drop the rows past this step, and a last one that was left half written."""
        if "steps" in self._columns:
            column, (_, *lines) = self._columns.index("steps"), self._read()
            whole = lines if self._path.read_bytes().endswith(b"\n") else lines[:-1]
            kept = (line for line in whole if len(line) > column and float(line[column] or 0) <= steps)
            files.replace_file(self._path, files.csv_bytes([self._columns, *kept]))

    def _read(self) -> list[list[str]]:
        if not self._path.exists():
            return []
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))


class TensorBoardLogger:
    """Writes each figure against `steps`. `after` hides what an earlier process logged past that step."""

    def __init__(self, folder: files.PathLike, after: int | None = None) -> None:
        writer = checks.extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._writer = writer(str(folder), purge_step=None if after is None else after + 1)

    def log(self, row: Mapping[str, float]) -> None:
        for key, value in row.items():
            if not math.isnan(value):
                self._writer.add_scalar(key, value, row["steps"])

    def close(self) -> None:
        self._writer.close()


class ProgressBar:
    """Shows a `Tracker`'s rows in a `with` block: a bar on a terminal, else a line every few seconds."""

    def __init__(self, steps: int | None = None, console: Console | None = None) -> None:
        self._total = steps
        self._console = console or Console()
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
        if self._bar:
            self._task = self._bar.add_task("starting", total=self._total)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._unshown:
            self._show(self._unshown)
        if self._bar:
            self._bar.stop()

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
            self._console.out(" | ".join(parts), highlight=False)
