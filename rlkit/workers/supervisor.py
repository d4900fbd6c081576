"""The main process's end: it sends requests to workers, and every wait notices one that is dead or stuck."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from rlkit.adapters import EnvSource
from rlkit.adapters.heartbeat import POLL_SECONDS, Heartbeat, Phase, Stop, stuck_for
from rlkit.buffers import Tree, seal
from rlkit.errors import EnvError, RlkitError, WorkerError
from rlkit.workers.pickling import pickled_source
from rlkit.workers.worker import Failure, Worker

# Importing torch or building a graph is slow and no env's fault, so a short time-out does not apply to it.
_MIN_IMPORT_SECONDS = 120.0


class Lost(NamedTuple):
    """What a transport gives in place of an answer when a worker has died."""

    reason: str
    cause: Exception | None = None


class Transport(ABC):
    """Runs workers somewhere, and carries requests and answers. Workers are known by their index."""

    shares_memory: ClassVar[bool]
    """Whether a shared buffer that is sent to a worker is the same memory there."""
    max_replacements: ClassVar[int] = 0
    """How often one worker may be lost and replaced during one request."""

    @abstractmethod
    def start(self, index: int, worker: Worker) -> Heartbeat:
        """Start a worker, in place of any that had this index. `receive` keeps its heartbeat current."""

    @abstractmethod
    def share(self, tree: Tree) -> object:
        """A large argument for several workers, in a form that is sent cheaply and arrives as the tree."""

    @abstractmethod
    def send(self, index: int, method: str, args: Sequence[object]) -> None: ...

    @abstractmethod
    def receive(self, indices: Sequence[int], seconds: float) -> dict[int, object]:
        """The answers that come from these workers within `seconds`. One may be a `Failure` or `Lost`."""

    @abstractmethod
    def set_stop(self, is_stopped: bool) -> None:
        """What the workers' `stop()` gives from now on."""

    @abstractmethod
    def kill(self, index: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Let the workers close their envs, and kill those that have not done so within seconds."""


class _Request(NamedTuple):
    method: str
    args: Sequence[object]
    may_import: bool = False


@dataclass
class _Slot:
    index: int
    worker: Worker
    heartbeat: Heartbeat
    set_up: dict[str, _Request] = field(default_factory=dict)
    """What a replacement has to be sent first."""
    pending: deque[_Request] = field(default_factory=deque)
    """The first has been sent. There are more only while a replacement catches up."""
    answer: object = None
    replacements: int = 0


class Supervisor:
    """Starts `workers` on `transport`, gives each the env `source`, and then asks one request at a time."""

    def __init__(
        self, transport: Transport, workers: Sequence[Worker], source: EnvSource, timeout: float
    ) -> None:
        self.transport, self._source, self._env_name, self._timeout = transport, source, source.name, timeout
        self.losses: list[str] = []
        """Describes each worker that has been replaced."""
        self._n_requests = 0
        try:
            shared = self._shared_source()
            self._slots = [_Slot(i, worker, transport.start(i, worker)) for i, worker in enumerate(workers)]
            self.set_up("load_source", shared, may_import=True)
        except BaseException:
            self.close()
            raise

    def set_up(
        self, method: str, *args: object, to: Iterable[int] | None = None, may_import: bool = False
    ) -> list[Any]:
        """As `call`, for a request that changes a worker for good. A replacement is sent it again."""
        self.send(method, *args, to=to, may_import=may_import)
        answers = self.wait()
        for slot in self._asked:
            slot.set_up[method] = _Request(method, args, may_import)
        for shared in args:
            if isinstance(shared, Tree):
                seal(shared)
        return answers

    def call(self, method: str, *args: object, stop: Stop | None = None) -> list[Any]:
        """Run a method of every worker, and give their answers in order."""
        self.send(method, *args, stop=stop)
        return self.wait(stop)

    def send(
        self,
        method: str,
        *args: object,
        to: Iterable[int] | None = None,
        stop: Stop | None = None,
        may_import: bool = False,
    ) -> None:
        """Ask the workers at the indices `to`, or all of them, to run a method."""
        self._asked = self._slots if to is None else [self._slots[index] for index in to]
        self._n_requests += 1
        self.transport.set_stop(bool(stop and stop()))
        for slot in self._asked:
            slot.pending, slot.replacements = deque([_Request(method, args, may_import)]), 0
            self._send_next(slot)

    def wait(self, stop: Stop | None = None) -> list[Any]:
        """The answers to the last `send`, in order. Once `stop()` is true, the workers are told."""
        while any(slot.pending for slot in self._asked):
            self.poll(stop, POLL_SECONDS)
        return [slot.answer for slot in self._asked]

    def poll(self, stop: Stop | None, seconds: float = 0.0) -> None:
        """Take in the answers that have come. Raises for a worker that has failed, died or got stuck."""
        if stop and stop():
            self.transport.set_stop(True)
        busy = [slot for slot in self._asked if slot.pending]
        answers = self.transport.receive([slot.index for slot in busy], seconds)
        for index, answer in answers.items():
            self._take_answer(self._slots[index], answer)
        if not answers:
            self._raise_if_stuck(busy)

    def close(self) -> None:
        self.transport.close()

    def _shared_source(self) -> object:
        return self.transport.share(Tree({"pickle": pickled_source(self._source)}))

    def _send_next(self, slot: _Slot) -> None:
        slot.heartbeat.watch()
        self.transport.send(slot.index, slot.pending[0].method, slot.pending[0].args)

    def _take_answer(self, slot: _Slot, answer: object) -> None:
        if isinstance(answer, Failure):
            answer.raise_from(slot.worker)
        if isinstance(answer, Lost):
            self._replace(slot, *answer)
        else:
            slot.answer = answer
            slot.pending.popleft()
        if slot.pending:
            self._send_next(slot)

    def _replace(self, slot: _Slot, reason: str, cause: Exception | None) -> None:
        slot.replacements += 1
        if not self.transport.max_replacements:
            raise self._error(slot, reason)
        if slot.replacements > self.transport.max_replacements:
            raise WorkerError(
                f"{slot.worker} ({self._env_name}) died {slot.replacements} times in a row: {reason}"
            ) from cause
        self.losses.append(f"{slot.worker} was lost ({reason})")
        slot.worker = slot.worker.replacement(salt=self._n_requests)
        slot.heartbeat = self.transport.start(slot.index, slot.worker)
        if "load_source" in slot.set_up:  # send it as it is now, with the attributes that have been set
            slot.set_up["load_source"] = _Request("load_source", [self._shared_source()], may_import=True)
        slot.pending = deque([*slot.set_up.values(), slot.pending[-1]])

    def _raise_if_stuck(self, busy: Sequence[_Slot]) -> None:
        silent = [slot for slot in busy if slot.heartbeat.silent_for() > self._patience(slot)]
        # One that waits for another is not to blame, unless all of them wait.
        blamed = [slot for slot in silent if slot.heartbeat.phase is not Phase.WAITING]
        if blamed or (silent and len(silent) == len(busy)):
            stuck = (blamed or silent)[0]
            self.transport.kill(stuck.index)
            raise self._error(stuck, stuck_for(self._patience(stuck)))

    def _patience(self, slot: _Slot) -> float:
        is_slow_work = slot.pending[0].may_import or slot.heartbeat.phase is Phase.CAPTURE
        return max(self._timeout, _MIN_IMPORT_SECONDS) if is_slow_work else self._timeout

    def _error(self, slot: _Slot, reason: str) -> RlkitError:
        env, phase = slot.heartbeat.env, slot.heartbeat.phase
        if phase in (Phase.IDLE, Phase.WAITING, Phase.CAPTURE):
            return WorkerError(f"{slot.worker} failed outside any env: {reason}")
        return EnvError(f"env {env} ({self._env_name}) failed in {phase!s}, in {slot.worker}: {reason}")
