"""Wrappers for stdout and stderr, so that a failure to print cannot stop a run."""

import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class TolerantStream:
    """A text stream that escapes what it cannot encode, and drops what it cannot write."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self.error: Exception | None = None
        """The error that last caused text to be dropped."""

    def write(self, text: str) -> int:
        try:
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                encoding = getattr(self._stream, "encoding", None) or "ascii"
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        except (OSError, ValueError) as error:  # a closed file raises ValueError
            self._drop_buffer(error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except (OSError, ValueError) as error:
            self._drop_buffer(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _drop_buffer(self, error: Exception) -> None:
        """Discard the buffered text. Otherwise Python retries it at exit, and exits with code 120."""
        self.error = error
        with suppress(OSError, ValueError, AttributeError), open(os.devnull, "wb") as null:
            descriptor = self._stream.fileno()
            with open(os.dup(descriptor), "wb") as original:
                os.dup2(null.fileno(), descriptor)
                self._stream.flush()
                # A full disk or pipe may recover, so restore it. A closed pipe or terminal never does.
                if isinstance(error, OSError) and error.errno in (*DISK_FULL, errno.EAGAIN):
                    os.dup2(original.fileno(), descriptor)


class _NullStream(io.TextIOBase):
    """Stands in for a stream that was closed before Python started."""

    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def tolerant_output() -> Iterator[None]:
    """Make `sys.stdout` and `sys.stderr` tolerant in this block. This also covers an env's prints."""
    originals: dict[str, IO[str] | None] = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrappers = {
        name: TolerantStream(_NullStream() if stream is None else stream)  # type: ignore[arg-type]
        for name, stream in originals.items()
        if not isinstance(stream, TolerantStream)
    }
    vars(sys).update(wrappers)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            wrapper.flush()
            if getattr(sys, name) is wrapper:
                setattr(sys, name, originals[name])
