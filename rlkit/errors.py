"""The errors that rlkit raises. Each message names the cause and, where there is one, the fix."""

import warnings
from pathlib import Path

from rlkit.output import tolerant_output


class RlkitError(Exception):
    """The base class of rlkit's errors."""


class UsageError(RlkitError, ValueError):
    """A mistake in the user's input, such as a setting, an id, a space or a path."""


class DamagedCheckpoint(UsageError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({reason})")


class NotEnoughMemoryError(RlkitError, MemoryError):
    """An allocation would not fit, and was refused before any memory was allocated."""


class EnvError(RlkitError, RuntimeError):
    """An env raised, got stuck or returned something unusable. Its own error is the cause."""


class OutOfRestarts(EnvError):
    """An env failed after earlier failures in the same batch had used up the remaining restarts."""


class PolicyError(RlkitError, RuntimeError):
    """A user's plain policy raised, or returned something that is not an action of the space."""


class WorkerError(RlkitError, RuntimeError):
    """A worker process died, or failed outside any env."""


class NonFiniteError(RlkitError, FloatingPointError):
    """A loss, a gradient or an action is NaN or infinite."""


class Terminated(SystemExit):
    """Raised on SIGTERM or another stopping signal, as KeyboardInterrupt is raised on Ctrl-C."""


class RlkitWarning(UserWarning):
    """A problem that the user should know about, but that does not stop the run."""


def warn(message: str) -> None:
    with tolerant_output():
        warnings.warn(message, RlkitWarning, stacklevel=3)


def describe(error: BaseException) -> str:
    """Formats an error for use as the reason in another error's message."""
    return str(error) if isinstance(error, RlkitError) else f"{type(error).__name__}: {error}"
