"""One writer's hold on a run folder, which lasts when the folder is renamed or deleted."""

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
    """A path may come to name another run's folder, so ask `locate` before each write.

    While it is held, the lock file's inode tells the folder from any other. At other times a random id does.
    `furnish` is called for a folder that replaces a lost one.
    """

    def __init__(self, path: Path, furnish: Callable[[Path], None]) -> None:
        self._path, self._furnish = path, weakref.WeakMethod(furnish)
        self._lock: filelock.BaseFileLock | None = None
        self._id: bytes | None = None

    @property
    def is_held(self) -> bool:
        return self._lock is not None

    def acquire(self) -> None:
        try:
            if self._id is None or self._has_our_id():
                self._take(self._path)
            else:
                self._take_a_fresh_folder()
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
        """The run's folder as of now. Raises OSError if it is lost and no other can be made."""
        if not self._lock or self._has_our_lock(self._path):
            return self._path
        if renamed := next(filter(self._has_our_lock, self._path.parent.glob("*")), None):
            old = self._path
            self._settle_in(renamed)
            warn(f"The run folder {old} was renamed, so the run goes on in {renamed}.")
            return renamed
        if self._has_our_id():  # only the lock file is gone
            with suppress(filelock.Timeout):
                self._take(self._path)
                return self._path
        self._take_a_fresh_folder()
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

    def _take(self, folder: Path) -> None:
        lock = filelock.FileLock(folder / _LOCK, thread_local=False)
        with lock.acquire(timeout=0):
            if not (folder / _ID).exists():
                files.replace_file(folder / _ID, uuid.uuid4().hex.encode())
            self._id, self._lock_stat = (folder / _ID).read_bytes(), os.stat(folder / _LOCK)
            lock.acquire()  # beyond this block, which lets go after a failure
        self.release()
        self._lock = lock
        self._settle_in(folder)

    def _take_a_fresh_folder(self) -> None:
        """Never under the old name, which whoever deleted the folder may be about to use."""
        lost = self._path
        self._take(make_fresh_folder(lost.parent, f"{lost.name}-continued"))
        warn(f"The run folder {lost} was deleted or moved away, so the run goes on in {self._path}.")
        if furnish := self._furnish():
            furnish(self._path)

    def _settle_in(self, folder: Path) -> None:
        if _held.get(self._path) is self:
            del _held[self._path]
        self._path, _held[folder] = folder, self


def following(path: files.PathLike) -> Callable[[], Path]:
    """Gives where `path` is now: made absolute, and moving along with any held run folder that it lies in."""
    absolute = Path(path).expanduser().absolute()
    for folder in (absolute, *absolute.parents):
        if lock := _held.get(folder):
            inside = absolute.relative_to(folder)
            return lambda: lock.locate() / inside
    return lambda: absolute


def make_fresh_folder(parent: Path, name: str) -> Path:
    """`name`, or the first of name-2, name-3 and so on that is free."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (f"{name}-{number}" if number > 1 else name)
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
