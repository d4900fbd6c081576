"""The signals that stop a process, holding them back while it saves, and interrupting a stuck call."""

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
from typing import Any, NoReturn

from rlkit.errors import Terminated

# From the keyboard, from a terminal that closes, and from a batch scheduler before its time limit.
_NAMES = "SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
STOPPING: tuple[signal.Signals, ...] = tuple(
    getattr(signal, name) for name in _NAMES if hasattr(signal, name)
)
# Unlike `signal.getsignal`, this sees a handler that C code has installed, as `faulthandler.register` does.
_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


@dataclass
class _Handler:
    """Marks a handler as rlkit's own."""

    react: Callable[[int], object]
    replaced: Any = signal.SIG_DFL

    def __call__(self, number: int, _: object) -> None:
        self.react(number)


@contextmanager
def handled(react: Callable[[int], object]) -> Iterator[None]:
    """In this block, a stopping signal calls `react(number)`. Off the main thread nothing changes.

    An ignored signal stays ignored, as under nohup. A user's handler stays, except for Ctrl-C and SIGTERM.
    """
    with ExitStack() as stack:
        for number in filter(_is_ours_to_take, STOPPING) if _is_main_thread() else ():
            handler = _Handler(react, signal.getsignal(number) or signal.SIG_DFL)
            stack.callback(signal.signal, number, handler.replaced)
            signal.signal(number, handler)
        yield


@contextmanager
def blocked() -> Iterator[None]:
    """Processes that are started in this block outlive a stopping signal that is sent to the whole job.

    Ctrl-C is left out, so that a start that hangs can be escaped. Ray and multiprocessing see to that one.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, set(STOPPING) - {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def interrupt(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


def say(message: str) -> None:
    """Not print, which a handler must not enter while the main thread is inside it."""
    if sys.__stderr__:  # without which descriptor 2 may be any file
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode())


class GaveUp(KeyboardInterrupt):
    """Ends a wait in `Hold.impatient`. As an interrupt, it is not taken for an env's failure."""


class Hold:
    """Keeps the stopping signals that arrive during a save."""

    def __init__(self) -> None:
        self.arrived: list[int] = []
        self._timer: threading.Timer | None = None
        self._is_overdue = False

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """For a wait that may be stuck. Once a signal has been held this long, the block gets `GaveUp`."""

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
    """Stopping signals wait until this block ends, or the outermost such block, and then take effect."""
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
            delivery = suppress(KeyboardInterrupt, Terminated)  # which would hide that the save failed
            raise
        finally:
            with delivery:
                for number in hold.arrived:
                    signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_ours_to_take(number: int) -> bool:
    handler = signal.getsignal(number)
    if number in (signal.SIGINT, signal.SIGTERM):
        return handler != signal.SIG_IGN
    return isinstance(handler, _Handler) or not _native_handler(number)


def _give_back_in_fork() -> None:
    """A process that an env forks must end on these as usual, or no one could end it."""
    _holds.clear()
    for number in STOPPING:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.replaced)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_give_back_in_fork)


class Watchdog:
    """Its thread lasts until it finds nothing to watch, as starting one can cost more than a small batch."""

    def __init__(self, period: float) -> None:
        self._period, self._lock = period, threading.Lock()
        self._is_stuck: Callable[[], bool] | None = None
        self._has_thread = False

    @contextmanager
    def watching(self, is_stuck: Callable[[], bool], fail: Callable[[], NoReturn]) -> Iterator[None]:
        """Call `fail()` inside the block whenever it `is_stuck()`, even in a sleep or a blocked read.

        That takes a signal, so on Windows and off the main thread nothing is watched.
        """
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            yield
            return

        is_exiting = not threading.main_thread().is_alive()

        def interrupt(*_: object) -> None:
            # Asked again, because the call may have returned since the signal was sent.
            if self._is_stuck and is_stuck():
                fail()

        def watch(main_thread: int) -> None:
            while self._has_work_after_a_period(is_exiting):
                if (check := self._is_stuck) and check():
                    signal.pthread_kill(main_thread, signal.SIGURG)

        # Few programs use SIGURG, and one that arrives late is ignored.
        before = signal.signal(signal.SIGURG, interrupt)
        try:
            with self._lock:
                self._is_stuck = is_stuck
                if not self._has_thread:
                    # No daemon, or it might be the one to free tensors as Python exits, which aborts.
                    threading.Thread(target=watch, args=[threading.get_ident()], name="rlkit-watch").start()
                    self._has_thread = True
            yield
        finally:
            self._is_stuck = None
            signal.signal(signal.SIGURG, before or signal.SIG_DFL)

    def _has_work_after_a_period(self, began_at_exit: bool) -> bool:
        time.sleep(self._period)
        # A block that an interrupt left open must not keep Python from exiting.
        is_wanted = began_at_exit or threading.main_thread().is_alive()
        with self._lock:
            self._has_thread = is_wanted and self._is_stuck is not None
            return self._has_thread
