"""Handling the signals that stop a run, deferring them during a save, and interrupting stuck calls."""

import _thread
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

from rlkit.errors import Terminated

# Sent by the keyboard, by a terminal that closes, or by a batch scheduler before its time limit.
_NAMES = "SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
STOPPING: tuple[signal.Signals, ...] = tuple(
    getattr(signal, name) for name in _NAMES if hasattr(signal, name)
)
# Unlike `signal.getsignal`, this sees a handler that C code has installed, as `faulthandler.register` does.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


@dataclass
class _Handler:
    """A signal handler that rlkit installed, with the handler that it replaced."""

    react: Callable[[int], object]
    replaced: Callable[[int, FrameType | None], object] | int = signal.SIG_DFL

    def __call__(self, number: int, _: object) -> None:
        self.react(number)


@contextmanager
def handled(react: Callable[[int], object]) -> Iterator[None]:
    """In this block, a stopping signal calls `react(number)`. It has no effect outside the main thread.

    Ignored signals stay ignored, as under nohup. A user's handlers are kept, except for Ctrl-C and SIGTERM.
    """
    with ExitStack() as stack:
        for number in filter(_may_replace_handler, STOPPING) if _is_main_thread() else ():
            handler = _Handler(react, signal.getsignal(number) or signal.SIG_DFL)
            stack.callback(signal.signal, number, handler.replaced)
            signal.signal(number, handler)
        yield


@contextmanager
def blocked() -> Iterator[None]:
    """Block the stopping signals, so that processes started here survive a signal sent to the whole job.

    Ctrl-C is not blocked, so that the user can abort a start that hangs. Ray and multiprocessing handle
    Ctrl-C themselves.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            previous = signal.pthread_sigmask(signal.SIG_BLOCK, set(STOPPING) - {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous)
        yield


def interrupt(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


def say(message: str) -> None:
    """Write to stderr from a signal handler. `print` is unsafe there, because it is not re-entrant."""
    if sys.__stderr__:  # otherwise descriptor 2 may belong to any file
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode())


class GaveUp(KeyboardInterrupt):
    """Ends a wait in `Hold.impatient`. It is an interrupt so that it is not mistaken for an env failure."""


class Hold:
    """Records the stopping signals that arrive during a save, so that they can be delivered afterwards."""

    def __init__(self) -> None:
        self.arrived: list[int] = []
        self._timer: threading.Timer | None = None
        self._is_overdue = False

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """Wrap a wait that may be stuck. Raises `GaveUp` in it once a signal has waited for `seconds`."""

        def give_up() -> None:
            self._is_overdue = True
            _thread.interrupt_main(signal.Signals(self.arrived[0]))

        self._timer = timer = threading.Timer(seconds, give_up)
        try:
            self._start_timer()
            yield
        finally:
            self._timer = None
            timer.cancel()
            if timer.is_alive():
                timer.join()
            self._is_overdue = False

    def note(self, number: int) -> None:
        if self._is_overdue:
            self._is_overdue = False
            raise GaveUp
        self.arrived.append(number)
        if len(self.arrived) == 1:
            say("A checkpoint is being saved. The run stops as soon as that is done.")
        self._start_timer()

    def _start_timer(self) -> None:
        if self.arrived:
            timer, self._timer = self._timer, None
            if timer:
                timer.start()


_holds: list[Hold] = []


@contextmanager
def held() -> Iterator[Hold]:
    """Defer stopping signals until this block ends. With nested blocks, the outermost one delivers them."""
    if not _is_main_thread():
        yield Hold()
    elif _holds:
        yield _holds[0]
    else:
        hold = Hold()
        delivery: AbstractContextManager[None] = nullcontext()
        try:
            with handled(hold.note):
                _holds.append(hold)
                try:
                    yield hold
                finally:
                    _holds.clear()
        except Exception:
            delivery = suppress(KeyboardInterrupt, Terminated)  # these would hide that the save failed
            raise
        finally:
            with delivery:
                for number in hold.arrived:
                    signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _may_replace_handler(number: int) -> bool:
    handler = signal.getsignal(number)
    if number in (signal.SIGINT, signal.SIGTERM):
        return handler != signal.SIG_IGN
    return isinstance(handler, _Handler) or not _native_handler(number)


def _restore_handlers_after_fork() -> None:
    """Restore the original handlers in a process that an env forks, so that signals can still stop it."""
    _holds.clear()
    for number in STOPPING:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.replaced)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_restore_handlers_after_fork)


class Watchdog:
    """Interrupts the main thread when a call is stuck, checking every `period` seconds.

    The thread is reused until it finds nothing to watch, because starting a thread can cost more than
    collecting a small batch.
    """

    def __init__(self, period: float) -> None:
        self._period, self._lock = period, threading.Lock()
        self._is_stuck: Callable[[], bool] | None = None
        self._has_thread = False

    @contextmanager
    def watching(self, is_stuck: Callable[[], bool], fail: Callable[[], NoReturn]) -> Iterator[None]:
        """Call `fail()` inside the block whenever `is_stuck()` is true, even in a sleep or a blocked read.

        This needs a signal, so it has no effect on Windows or outside the main thread.
        """
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            yield
            return

        is_exiting = not threading.main_thread().is_alive()

        def interrupt(*_: object) -> None:
            # Check again, because the call may have returned since the signal was sent.
            if self._is_stuck and is_stuck():
                fail()

        def watch(main_thread: int) -> None:
            while self._sleep_and_check_needed(is_exiting):
                if (check := self._is_stuck) and check():
                    signal.pthread_kill(main_thread, signal.SIGURG)

        # Few programs use SIGURG, and one that arrives late is ignored.
        previous = signal.signal(signal.SIGURG, interrupt)
        try:
            with self._lock:
                self._is_stuck = is_stuck
                if not self._has_thread:
                    # Not a daemon: a daemon thread that frees tensors while Python exits aborts the process.
                    threading.Thread(target=watch, args=[threading.get_ident()], name="rlkit-watch").start()
                    self._has_thread = True
            yield
        finally:
            self._is_stuck = None
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def _sleep_and_check_needed(self, began_at_exit: bool) -> bool:
        time.sleep(self._period)
        # A block that an interrupt left open must not keep Python from exiting.
        may_continue = began_at_exit or threading.main_thread().is_alive()
        with self._lock:
            self._has_thread = may_continue and self._is_stuck is not None
            return self._has_thread
