"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    partial = _partial(path)
    try:
        _write(partial, content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """The folder appears with all of its files, or not at all."""
    partial = _partial(path)
    try:
        partial.mkdir(exist_ok=True)
        for name, content in files.items():
            _write(partial / name, content)
        _sync_folder(partial)
        partial.rename(path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
