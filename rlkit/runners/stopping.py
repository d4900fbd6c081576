"""When a run ends: at a limit, or on a signal."""

import math
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from rlkit import checks
from rlkit.errors import Terminated


class Stopper:
    """The limits of a run. Inside a `with` block, Ctrl-C and SIGTERM count as limits too.

    The first such signal lets the block finish, so that it can save, and takes effect as the block
    ends: as KeyboardInterrupt, or as exit code 143. A second one takes effect at once.
    """

    def __init__(
        self, steps: int | None = None, iterations: int | None = None, max_seconds: float | None = None
    ) -> None:
        self.steps = None if steps is None else checks.count("steps", steps)
        self.iterations = None if iterations is None else checks.count("iterations", iterations)
        self.max_seconds = None if max_seconds is None else checks.limit("max_seconds", max_seconds)
        self._deadline = time.monotonic() + (self.max_seconds or math.inf)
        self._signal: signal.Signals | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Stopper":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._signal and error_type is None:
            raise _exception_for(self._signal)

    def at_once(self) -> bool:
        """Whether to cut the present batch short. Pass it to `collect` as `stop`."""
        return self._signal is not None or time.monotonic() >= self._deadline

    def reason(self, steps: int, iterations: int) -> str | None:
        """Why to stop now, or None to go on."""
        if self._signal:
            return self._signal.name
        if self.steps and steps >= self.steps:
            return "steps"
        if self.iterations and iterations >= self.iterations:
            return "iterations"
        return "max_seconds" if self.at_once() else None

    def _note(self, number: int, _: object) -> None:
        if self._signal:
            raise _exception_for(number)
        self._signal = signal.Signals(number)
        # Not print, which a handler must not enter while the main thread is inside it.
        with suppress(OSError):
            os.write(2, b"\nStopping to save. If an env is stuck, send the signal again.\n")


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number)
