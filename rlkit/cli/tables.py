"""Prints results. Tables contain users' text, which must not be interpreted as markup."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.table import Column, Table


def print_table(lines: Sequence[Sequence[Any]], title: str | None = None) -> None:
    """The first line is the header."""
    headers = (Column(header.replace("_", " "), overflow="fold") for header in lines[0])
    table = Table(*headers, box=None, title=title, title_justify="left")
    for line in lines[1:]:
        table.add_row(*map(_as_text, line))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # do not wrap lines in a file or pipe
    console.print(table)


def _as_text(cell: object) -> str:
    if cell is None:
        return "-"
    return f"{cell:.5g}" if isinstance(cell, float) else str(cell)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps whatever an env prints, from Python, C or a worker, out of the JSON on stdout."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
