"""Writing files, so that a crash or a full disk cannot leave one half done."""

import csv
import io
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from rlkit.errors import UsageError, warn

PathLike = str | os.PathLike[str]


def output_path(path: Path, *suffixes: str) -> Path:
    """`path` with its folder made, refused before any work is done if it is not one of these kinds."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"{path} must be a file whose name ends in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {path.parent}: {error.strerror}.") from None
    return path


def replace_file(path: PathLike, content: bytes) -> None:
    path = Path(path)
    partial = _partial(path)
    try:
        _write(partial, content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_folder(path: Path, files: Iterable[tuple[str, bytes | Path]]) -> None:
    """The folder appears with all of its files, or not at all. A path among them is a file to share."""
    partial = _partial(path)
    try:
        partial.mkdir(exist_ok=True)
        for name, content in files:
            if isinstance(content, bytes):
                _write(partial / name, content)
            else:
                link(content, partial / name)
        _sync_folder(partial)
        partial.rename(path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that no one finds it half deleted."""
    shutil.rmtree(_partial(path), ignore_errors=True)
    shutil.rmtree(path.rename(_partial(path)))


def remove_leftovers(folder: Path) -> None:
    """The folders that a killed process was making or removing."""
    for path in folder.glob(".*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def csv_bytes(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def as_csv_text(text: str) -> str:
    """A spreadsheet would run a cell with one of these first characters as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def link(source: PathLike, path: PathLike) -> None:
    """A second name for a file that never changes."""
    try:
        os.link(source, path)
    except OSError:  # FAT and some network file systems have no hard links
        warn("This disk has no hard links, so each checkpoint copies the whole replay. Save less often.")
        _write(Path(path), Path(source).read_bytes())


def _sync_folder(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
