"""The errors that rlkit raises. Each message names the cause and, where there is one, the fix."""

import warnings
from pathlib import Path

from rlkit.output import tolerant_output


class RlkitError(Exception):
    """Base of them all."""


class UsageError(RlkitError, ValueError):
    """A mistake in what was asked for: a setting, an id, a space, a path."""


class DamagedCheckpoint(UsageError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({reason})")


class NotEnoughMemoryError(RlkitError, MemoryError):
    """Memory was refused before any of it was taken."""


class EnvError(RlkitError, RuntimeError):
    """An env raised, got stuck or returned something unusable."""


class OutOfRestarts(EnvError):
    """An env failed when the restarts of its batch had used up all that were left."""


class PolicyError(RlkitError, RuntimeError):
    """A user's plain policy raised, or gave no action of the space."""


class WorkerError(RlkitError, RuntimeError):
    """A worker process died, or failed outside any env."""


class NonFiniteError(RlkitError, FloatingPointError):
    """A loss, a gradient or an action is NaN or infinite."""


class Terminated(SystemExit):
    """SIGTERM or another stopping signal, as KeyboardInterrupt is Ctrl-C."""


class RlkitWarning(UserWarning):
    """Something that the user should know of, though the work goes on."""


def warn(message: str) -> None:
    with tolerant_output():
        warnings.warn(message, RlkitWarning, stacklevel=3)


def describe(error: BaseException) -> str:
    """An error as the reason inside another's message."""
    return str(error) if isinstance(error, RlkitError) else f"{type(error).__name__}: {error}"
