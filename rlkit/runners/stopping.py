"""`Stopper` ends a run at a limit or on a signal. `Interval` schedules periodic work by step count."""

import math
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from rlkit.config.run import Limits
from rlkit.errors import warn
from rlkit.output import tolerant_output
from rlkit.runners.tracker import WINDOW
from rlkit.system import signals

# Time for a batch to finish after a stop. A run resumed from a whole batch equals an unbroken one.
_GRACE_SECONDS = 1.0


class Stopper:
    """Decides when a run stops: at a limit or, in a `with` block, on Ctrl-C, SIGTERM, SIGHUP and the like.

    The first signal lets the block finish and save, and then raises KeyboardInterrupt or exits with code 128
    plus the signal's number. A second signal takes effect immediately, unless a checkpoint is being saved.
    Inside the block, output that cannot be written is dropped instead of ending the run.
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
        """`target_return` applies to the training return, or with `by_evaluation` to the evaluation's."""
        self.limits = Limits(steps, iterations, max_seconds, target_return)
        self._until, self._by_evaluation = until, by_evaluation
        self._deadline = time.monotonic() + (self.limits.max_seconds or math.inf)
        self._signal: signal.Signals | None = None
        self._ignore_signals_until = -math.inf

    def __enter__(self) -> "Stopper":
        self._stack = ExitStack()
        self._stack.enter_context(signals.handled(self._on_signal))
        self._stack.enter_context(tolerant_output())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        if self._signal and error_type is None:
            signals.interrupt(self._signal)

    def at_once(self) -> bool:
        """Whether to cut the current batch short. Pass this method to `collect` as `stop`."""
        return time.monotonic() >= self._deadline + _GRACE_SECONDS

    def limit_reached(self, row: Mapping[str, float]) -> str | None:
        """Like `reason`, but checks only the conditions that can already hold before the first batch."""
        if self._signal:
            return self.signal_name
        if self.limits.steps and row["steps"] >= self.limits.steps:
            return "steps"
        if self.limits.iterations and row["iteration"] >= self.limits.iterations:
            return "iterations"
        return "target_return" if self._meets_target(row) else None

    def reason(self, row: Mapping[str, float]) -> str | None:
        """Returns the reason to stop after this row of a `Tracker`, or None to continue."""
        reason = self.limit_reached(row)
        if not reason and self._until and self._until(row):
            reason = "condition"
        if not reason and time.monotonic() >= self._deadline:
            reason = self.signal_name or "max_seconds"  # a signal may have come just now
        if reason:
            self._allow_time_to_begin_saving()
        return reason

    @property
    def signal_name(self) -> str | None:
        return self._signal.name if self._signal else None

    def _meets_target(self, row: Mapping[str, float]) -> bool:
        mean = row.get("eval_return_mean" if self._by_evaluation else "return_mean", math.nan)
        if self.limits.target_return is None or not mean >= self.limits.target_return:
            return False
        if not self._by_evaluation and row["episodes"] >= WINDOW and not row["even_episodes"]:
            warn("The mean return is at its target, but does not count until every env has ended an episode.")
        return self._by_evaluation or row["even_episodes"] >= WINDOW

    def _on_signal(self, number: int) -> None:
        if not self._signal:
            self._signal, self._deadline = signal.Signals(number), min(self._deadline, time.monotonic())
            signals.say("Stopping to save. If an env is stuck, send the signal again.")
            return
        # A terminal that closes sends SIGHUP twice: through its shell, and through the kernel.
        is_duplicate = signal.Signals(number).name == "SIGHUP" and not self.at_once()
        if not is_duplicate and time.monotonic() >= self._ignore_signals_until:
            self._allow_time_to_begin_saving()
            signals.interrupt(number)

    def _allow_time_to_begin_saving(self) -> None:
        """Ignore repeated signals briefly, until the save starts and defers them itself."""
        self._ignore_signals_until = time.monotonic() + _GRACE_SECONDS


class Interval:
    """Detects when a count passes a multiple of `every`. Resuming keeps the schedule without saved state."""

    def __init__(self, every: int | None, start: int) -> None:
        self._every, self._last = every, start

    def passed(self, count: int) -> bool:
        last, self._last = self._last, count
        return bool(self._every and count // self._every > last // self._every)
