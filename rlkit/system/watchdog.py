"""Interrupting the main thread when a call in it is stuck."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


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
