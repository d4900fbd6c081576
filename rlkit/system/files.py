"""Atomic file operations, so that a crash or a full disk cannot leave a file half written."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlkit.errors import UsageError, warn

PathLike = str | os.PathLike[str]

# The errors from network and FUSE mounts that do not support fsync. Any other error means data was lost.
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF


def output_path(path: Path, *suffixes: str) -> Path:
    """Checks an output file's suffix and creates its folder. Call it before doing any work."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"{path} must be a file whose name ends in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {path.parent}: {error.strerror}.") from None
    return path


def replace_file(path: PathLike, content: bytes) -> None:
    with new_file(Path(path)) as partial:
        partial.write_bytes(content)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. The file replaces `path` only if the block succeeds."""
    partial = _partial(path)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder to fill. It is renamed to `path` only if the block succeeds."""
    partial = _partial(path)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        yield partial
        _sync_folder(partial)
        partial.rename(path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename the folder and then delete it, so that no reader finds it half deleted."""
    shutil.rmtree(_partial(path), ignore_errors=True)
    shutil.rmtree(path.rename(_partial(path)))


def remove_leftovers(folder: Path) -> None:
    """Delete the folders that a killed process was creating or removing."""
    for path in folder.glob(".*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def link(source: PathLike, path: PathLike) -> None:
    """Hard-link `path` to a file that never changes, or copy the file if hard links are not supported."""
    try:
        os.link(source, path)
    except OSError:  # FAT and some network file systems have no hard links
        warn("This disk has no hard links, so each checkpoint copies the whole replay. Save less often.")
        shutil.copyfile(source, path)
        sync(Path(path))


def sync(path: Path, flags: int = os.O_RDWR) -> None:
    """Flush `path` to disk, if the file system supports fsync."""
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def _sync_folder(path: Path) -> None:
    if sys.platform != "win32":
        sync(path, os.O_RDONLY)
