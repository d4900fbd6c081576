"""Reads, appends to and repairs a run's CSV log, which a user may have edited. Also has CSV helpers.

The log is streamed and never held in memory. rlkit's format is UTF-8, with a header followed by rows of
comma-separated numbers, sorted by step.
"""

import csv
import io
import itertools
import math
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlkit import checks
from rlkit.errors import UsageError, warn
from rlkit.system import files

_STEPS = "steps"


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    def is_half_written(self, header: Sequence[str]) -> bool:
        return not self.text.endswith(("\n", "\r")) and len(self.cells) < len(header)


def read_rows(path: Path, columns: Collection[str] | None = None) -> Iterator[dict[str, float]]:
    """Yields each row's values in `columns` (default: all). Skips empty cells and a half-written row."""
    header = read_header(path)
    checks.known(f"column of {path}", columns or (), header)
    indices = {name: header.index(name) for name in columns or header}
    for line in _data_lines(path):
        cells = line.cells
        if not any(cells) or line.is_half_written(header):
            continue
        if len(cells) != len(header) or any(_is_text(cells[i]) for i in indices.values()):
            raise UsageError(
                f"Line {line.number} of {path} is not {len(header)} plain numbers between commas: "
                f"{line.text.strip()!r:.100}. Correct it or remove it."
            )
        yield {name: float(cells[i]) for name, i in indices.items() if cells[i]}


def read_header(path: Path) -> list[str]:
    with closing(_all_lines(path)) as lines:
        return next((line.cells for line in lines), [])


class Appender:
    """Appends to a log, and first repairs it if something else has changed it since the last append."""

    def __init__(self) -> None:
        self._columns: list[str] = []
        self._last_fingerprint: tuple[int, bytes] | None = None

    def append(self, path: Path, columns: Collection[str], rows: Iterable[Mapping[str, float]]) -> None:
        """Writes all of the rows, or none of them if an OSError is raised. NaN becomes an empty cell."""
        if not path.exists():
            self._columns = []
        elif _fingerprint(path) != self._last_fingerprint:
            self._columns = mend(path, needs_steps=_STEPS in columns)
        self._last_fingerprint = None
        if new_columns := [name for name in columns if name not in self._columns]:
            old_rows = (
                line.cells + [""] * len(new_columns) for line in (_data_lines(path) if self._columns else ())
            )
            _replace(path, self._columns + new_columns, old_rows)
            self._columns += new_columns
        # Unbuffered, so that no pending bytes are flushed after a failure.
        with path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                for row in rows:
                    values = (row.get(name, math.nan) for name in self._columns)
                    unwritten = csv_bytes([["" if math.isnan(v) else f"{v:.12g}" for v in values]])
                    while unwritten:
                        unwritten = unwritten[file.write(unwritten) :]
            except OSError:
                file.truncate(size)
                raise
        self._last_fingerprint = _fingerprint(path)


def mend(path: Path, last_step: float = math.inf, needs_steps: bool = False) -> list[str]:
    """Restore a log to rlkit's format, drop the rows after `last_step`, and return the column names.

    Anything that is removed is kept in a backup file next to the log.
    """
    survey = _survey(path, last_step)
    header, indices = survey.header, survey.kept_columns()
    columns = [header[i] for i in indices]
    is_edited = survey.has_malformed_rows or survey.is_unsorted or columns != header
    if _STEPS not in columns and (is_edited or (header and needs_steps)):
        backup = set_aside(path, "edited")
        warn(f"{path} is no longer in rlkit's form, so a new log begins. Your file is kept as {backup.name}.")
        return []
    if not (is_edited or survey.has_rows_to_drop or survey.is_reformatted):
        return columns

    def valid_rows() -> Iterator[list[str]]:
        for line in _data_lines(path):
            if len(line.cells) == len(header) and not _is_dropped(line, header, last_step):
                cells = [line.cells[i] for i in indices]
                if not any(map(_is_text, cells)) and _is_row(line.cells, header):
                    yield cells

    backup = _backup_path(path, "edited" if is_edited else "dropped")
    try:
        if is_edited:
            shutil.copyfile(path, backup)
        elif survey.has_rows_to_drop:
            _replace(
                backup, header, (ln.cells for ln in _data_lines(path) if _is_dropped(ln, header, last_step))
            )
        rows = _sorted(valid_rows(), columns.index(_STEPS)) if survey.is_unsorted else valid_rows()
        _replace(path, columns, rows)
    except OSError:
        backup.unlink(missing_ok=True)
        raise
    if is_edited:
        warn(
            f"{path} was edited. It goes on with its rows of numbers, and your file is kept as {backup.name}."
        )
    return columns


def set_aside(path: Path, why: str) -> Path:
    return path.rename(_backup_path(path, why))


@dataclass
class _Survey:
    """What one pass over a log found, from which `mend` decides what to repair."""

    header: list[str]
    with_numbers: set[int] = field(default_factory=set)
    with_text: set[int] = field(default_factory=set)
    has_malformed_rows: bool = False
    has_rows_to_drop: bool = False
    is_unsorted: bool = False
    is_reformatted: bool = False
    """Only the formatting differs from rlkit's: line ends, quotes or blank lines."""

    def kept_columns(self) -> list[int]:
        """The columns' indices, except text-only ones and those with an empty, repeated or garbled name."""
        notes = self.with_text - self.with_numbers
        return [
            i
            for i, name in enumerate(self.header)
            if name and self.header.index(name) == i and i not in notes and not {"\0", "\ufffd"} & set(name)
        ]


def _survey(path: Path, last_step: float) -> _Survey:
    survey, previous_steps = _Survey(header := read_header(path)), -math.inf
    with path.open("rb") as file:
        survey.is_reformatted = file.readline(2**20) != (csv_bytes([header]) if header else b"")
    for line in _data_lines(path):
        survey.is_reformatted |= line.text != (",".join(line.cells) or '""') + "\n"
        survey.has_rows_to_drop |= _is_dropped(line, header, last_step)
        if not _is_row(line.cells, header):
            survey.is_reformatted = True
        elif len(line.cells) != len(header):
            survey.has_malformed_rows |= not line.is_half_written(header)
        else:
            for i, cell in enumerate(line.cells):
                if cell:
                    (survey.with_text if _is_text(cell) else survey.with_numbers).add(i)
            if not math.isnan(steps := _steps_of(line, header)):
                survey.is_unsorted |= steps < previous_steps
                previous_steps = steps
    survey.has_malformed_rows |= bool(survey.with_text)
    return survey


def _is_row(cells: Sequence[str], header: Sequence[str]) -> bool:
    """A line of empty cells counts as a row (of NaNs) only in a log that has no steps column."""
    return any(cells) or (_STEPS not in header and len(cells) == len(header))


def _is_dropped(line: _Line, header: Sequence[str], last_step: float) -> bool:
    return line.is_half_written(header) or _steps_of(line, header) > last_step


def _steps_of(line: _Line, header: Sequence[str]) -> float:
    try:
        return float(line.cells[header.index(_STEPS)])
    except (ValueError, IndexError):
        return math.nan


def _is_text(cell: str) -> bool:
    try:
        float(cell or 0)
    except ValueError:
        return True
    return False


def _sorted(rows: Iterable[list[str]], column: int) -> Iterator[list[str]]:
    """Sorts through a temporary file, so that only each row's key and offset are held in memory."""
    keys, offsets = array("d"), array("q")
    with tempfile.TemporaryFile() as file:
        for cells in rows:
            keys.append(float(cells[column] or 0))
            offsets.append(file.tell())
            file.write(",".join(cells).encode() + b"\n")
        for index in np.argsort(keys, kind="stable"):
            file.seek(offsets[index])
            yield file.readline().decode().rstrip("\n").split(",")


def _data_lines(path: Path) -> Iterator[_Line]:
    return itertools.islice(_all_lines(path), 1, None)


def _all_lines(path: Path) -> Generator[_Line, None, None]:
    """Each line is parsed separately, so that a stray quote cannot swallow the lines after it."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for number, text in enumerate(file, 1):
            try:
                cells = next(csv.reader([text], skipinitialspace=True))
            except csv.Error:
                cells = ["\ufffd"]
            yield _Line(number, text, cells)


def _replace(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with files.new_file(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(itertools.chain([header], rows))


def _fingerprint(path: Path) -> tuple[int, bytes]:
    """The file's size and header line. Opens it for writing, so that a locked file fails early."""
    with path.open("r+b") as file:
        return os.fstat(file.fileno()).st_size, file.readline(2**20)


def _backup_path(path: Path, why: str) -> Path:
    stem = f"{path.stem}_{why}_{time.strftime('%Y%m%d-%H%M%S')}"
    names = (path.with_stem(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def csv_bytes(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def as_csv_text(text: str) -> str:
    """Escapes text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
