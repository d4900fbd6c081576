"""The worker's end: an object whose methods the supervisor calls by name, and how its errors travel back."""

import pickle
import traceback
from dataclasses import dataclass
from typing import NoReturn, Self

from rlkit.adapters import EnvSource
from rlkit.adapters.heartbeat import Heartbeat, Stop
from rlkit.buffers import Tree
from rlkit.errors import RlkitError, WorkerError, describe


class Worker:
    """Made in the main process, and pickled into a process or a Ray actor. `str` names it in errors."""

    source: EnvSource

    def attach(self, heartbeat: Heartbeat, stop: Stop) -> None:
        """The transport calls this first. `stop()` is true once the present request should be cut short."""
        self.heartbeat, self.stop = heartbeat, stop

    def load_source(self, shared: Tree) -> None:
        self.source = pickle.loads(shared.pickle.data)

    def replacement(self, salt: int) -> Self:
        """In the main process: the worker to start in place of this one, which has been lost."""
        return self

    def close(self) -> None:
        """Called last, also after a failure."""


class PeerLost(Exception):
    """Another worker, which this one was talking to, has gone. The supervisor reports that one's error."""


class WorkerTraceback(Exception):
    """Stands as the cause of an error, to show where in the worker it was raised."""


@dataclass
class Failure:
    """An exception in a form that can always be pickled."""

    kind: type[RlkitError] | None
    message: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = type(error) if isinstance(error, RlkitError) else None
        return cls(kind, describe(error), traceback.format_exc())

    def raise_from(self, worker: Worker | str) -> NoReturn:
        error = self.kind(self.message) if self.kind else WorkerError(f"{worker}: {self.message}")
        raise error from WorkerTraceback(f"in {worker}\n{self.traceback}")
