"""Where rows of figures go: a CSV file, and the screen."""

import csv
import io
import math
import os
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rlkit.runners import files


class Logger(Protocol):
    def log(self, row: Mapping[str, float]) -> None: ...


class CsvLogger:
    """Appends each row at once, so a crash loses none. NaN is an empty cell, and a new key a new column."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._columns = next(iter(self._read()), [])

    def log(self, row: Mapping[str, float]) -> None:
        cells = {_as_text(key): "" if math.isnan(value) else f"{value:.12g}" for key, value in row.items()}
        if new := [key for key in cells if key not in self._columns]:
            self._columns += new
            widened = [line + [""] * len(new) for line in self._read()[1:]]
            files.replace_file(self._path, _encode([self._columns, *widened]))
        with self._path.open("ab") as file:
            file.write(_encode([[cells.get(key, "") for key in self._columns]]))

    def _read(self) -> list[list[str]]:
        if not self._path.exists():
            return []
        with self._path.open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))


def _as_text(key: str) -> str:
    """A spreadsheet would run a header with one of these first characters as a formula."""
    return f"'{key}" if key.startswith(("=", "+", "-", "@", "\t", "\r")) else key


def _encode(lines: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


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
        if self._total and rate:
            seconds = min(max(0, self._total - steps) / rate, timedelta.max.days)
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        if self._bar:
            self._bar.update(self._task, completed=steps, description=" | ".join(parts), refresh=True)
        else:
            self._console.out(" | ".join(parts), highlight=False)
