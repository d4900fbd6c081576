"""An exclusive lock on a run folder, which survives the folder being renamed or deleted."""

import itertools
import os
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from rlkit.errors import UsageError, warn
from rlkit.system import files

_LOCK, _ID = ".lock", ".id"
_held: "weakref.WeakValueDictionary[Path, FolderLock]" = weakref.WeakValueDictionary()


class FolderLock:
    """Locks a run folder. Call `locate` before each write, because another run may take over the path.

    While locked, the folder is identified by the lock file's inode, and otherwise by a random id stored in
    it. If the folder is lost, a new one is created and passed to `populate`.
    """

    def __init__(self, path: Path, populate: Callable[[Path], None]) -> None:
        self._path, self._populate = path, weakref.WeakMethod(populate)
        self._lock: filelock.BaseFileLock | None = None
        self._id: bytes | None = None

    @property
    def is_held(self) -> bool:
        return self._lock is not None

    def acquire(self) -> None:
        try:
            if self._id is None or self._has_our_id():
                self._lock_folder(self._path)
            else:
                self._lock_new_folder()
        except filelock.Timeout:
            raise UsageError(
                f"{self._path} is being written by another run. Stop or close that one first."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write in the run folder {self._path}: {error.strerror}.") from None

    def release(self) -> None:
        if _held.get(self._path) is self:
            del _held[self._path]
        if self._lock:
            self._lock.release()
        self._lock = None

    def locate(self) -> Path:
        """Returns the folder's current path. Raises OSError if it is lost and cannot be replaced."""
        if not self._lock or self._has_our_lock(self._path):
            return self._path
        if renamed := next(filter(self._has_our_lock, self._path.parent.glob("*")), None):
            old = self._path
            self._set_path(renamed)
            warn(f"The run folder {old} was renamed, so the run goes on in {renamed}.")
            return renamed
        if self._has_our_id():  # only the lock file is gone
            with suppress(filelock.Timeout):
                self._lock_folder(self._path)
                return self._path
        self._lock_new_folder()
        return self._path

    def _has_our_lock(self, folder: Path) -> bool:
        try:
            return os.path.samestat(self._lock_stat, os.stat(folder / _LOCK))
        except OSError:
            return False

    def _has_our_id(self) -> bool:
        try:
            return (self._path / _ID).read_bytes() == self._id
        except OSError:
            return False

    def _lock_folder(self, folder: Path) -> None:
        lock = filelock.FileLock(folder / _LOCK, thread_local=False)
        with lock.acquire(timeout=0):
            if not (folder / _ID).exists():
                files.replace_file(folder / _ID, uuid.uuid4().hex.encode())
            self._id, self._lock_stat = (folder / _ID).read_bytes(), os.stat(folder / _LOCK)
            lock.acquire()  # a second acquire keeps the lock after this block, unless the block fails
        self.release()
        self._lock = lock
        self._set_path(folder)

    def _lock_new_folder(self) -> None:
        """Uses a new name, because whoever deleted the folder may be about to reuse the old one."""
        lost = self._path
        self._lock_folder(make_fresh_folder(lost.parent, f"{lost.name}-continued"))
        warn(f"The run folder {lost} was deleted or moved away, so the run goes on in {self._path}.")
        if populate := self._populate():
            populate(self._path)

    def _set_path(self, folder: Path) -> None:
        if _held.get(self._path) is self:
            del _held[self._path]
        self._path, _held[folder] = folder, self


def following(path: files.PathLike) -> Callable[[], Path]:
    """Returns a function for the current absolute location of `path`.

    If `path` is inside a locked run folder, the location follows that folder when it moves.
    """
    absolute = Path(path).expanduser().absolute()
    for folder in (absolute, *absolute.parents):
        if lock := _held.get(folder):
            relative = absolute.relative_to(folder)
            return lambda: lock.locate() / relative
    return lambda: absolute


def make_fresh_folder(parent: Path, name: str) -> Path:
    """Create and return the first of `name`, name-2, name-3 and so on that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (f"{name}-{number}" if number > 1 else name)
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
