"""When a run ends: at a limit, or on a signal."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from rlkit import checks
from rlkit.errors import Terminated, warn
from rlkit.runners.latest import WINDOW

LIMITS = "steps", "iterations", "max_seconds", "target_return"
# A batch that ends this soon is not cut short, so that a resumed run equals one that never stopped.
_GRACE_SECONDS = 1.0


class Stopper:
    """The limits of a run. Inside a `with` block, Ctrl-C and SIGTERM count as limits too.

    The first such signal lets the block finish, so that it can save, and takes effect as the block
    ends: as KeyboardInterrupt, or as exit code 143. A second one takes effect at once.
    """

    def __init__(
        self,
        steps: int | None = None,
        iterations: int | None = None,
        max_seconds: float | None = None,
        target_return: float | None = None,
        until: Callable[[Mapping[str, float]], object] | None = None,
        by_evaluation: bool = False,
    ) -> None:
        """`target_return` is for a `Tracker`'s mean, or with `by_evaluation` for an evaluation's."""
        self.steps = None if steps is None else checks.count("steps", steps)
        self.iterations = None if iterations is None else checks.count("iterations", iterations)
        self.max_seconds = None if max_seconds is None else checks.limit("max_seconds", max_seconds)
        self.target_return = None if target_return is None else checks.finite("target_return", target_return)
        self._until, self._by_evaluation = until, by_evaluation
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
        return time.monotonic() >= self._deadline + _GRACE_SECONDS

    def limit_reached(self, row: Mapping[str, float]) -> str | None:
        """The part of `reason` that can hold before any batch."""
        if self._signal:
            return self.signal_name
        if self.steps and row["steps"] >= self.steps:
            return "steps"
        if self.iterations and row["iteration"] >= self.iterations:
            return "iterations"
        return "target_return" if self._meets_target(row) else None

    def reason(self, row: Mapping[str, float]) -> str | None:
        """Why to stop after this row of a `Tracker`, or None to go on."""
        if reason := self.limit_reached(row):
            return reason
        if self._until and self._until(row):
            return "condition"
        return "max_seconds" if time.monotonic() >= self._deadline else None

    @property
    def limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LIMITS}

    @property
    def signal_name(self) -> str | None:
        return self._signal.name if self._signal else None

    def _meets_target(self, row: Mapping[str, float]) -> bool:
        mean = row.get("eval_return_mean" if self._by_evaluation else "return_mean", math.nan)
        if self.target_return is None or not mean >= self.target_return:
            return False
        if not self._by_evaluation and row["episodes"] >= WINDOW and not row["even_episodes"]:
            warn("The mean return is at its target, but does not count until every env has ended an episode.")
        return self._by_evaluation or row["even_episodes"] >= WINDOW

    def _note(self, number: int, _: object) -> None:
        if self._signal:
            raise _exception_for(number)
        self._signal, self._deadline = signal.Signals(number), min(self._deadline, time.monotonic())
        # Not print, which a handler must not enter while the main thread is inside it.
        with suppress(OSError):
            os.write(2, b"\nStopping to save. If an env is stuck, send the signal again.\n")


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number)
