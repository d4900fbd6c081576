"""Interrupting the main thread when a call in it is stuck."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def watchdog(is_stuck: Callable[[], bool], fail: Callable[[], NoReturn], period: float) -> Iterator[None]:
    """Call `fail()` inside the block whenever it `is_stuck()`, even in a sleep or a blocked read.

    That takes a signal, so on Windows and off the main thread nothing is watched.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    done, main_thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not done.wait(period):
            if is_stuck():
                signal.pthread_kill(main_thread, signal.SIGURG)

    def interrupt(*_: object) -> None:
        # Asked again, because the call may have returned since the signal was sent.
        if not done.is_set() and is_stuck():
            fail()

    # Few programs use SIGURG, and one that arrives late is ignored.
    before = signal.signal(signal.SIGURG, interrupt)
    thread = threading.Thread(target=watch, name="rlkit-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # or it might be the one to free tensors as Python exits, which aborts
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
