"""When a run ends: at a limit, or on a signal."""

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

# A batch that ends this soon is not cut short, so that a resumed run equals one that never stopped.
_GRACE_SECONDS = 1.0


class Stopper:
    """The limits of a run. Inside a `with` block, Ctrl-C, SIGTERM, SIGHUP and their kin count as limits too.

    The first such signal lets the block finish, so that it can save, and takes effect as the block ends:
    as KeyboardInterrupt, or as exit code 128 plus its number. A second one takes effect at once, unless
    a checkpoint is being saved. Output that cannot be written is dropped in the block, and ends nothing.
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
        self.limits = Limits(steps, iterations, max_seconds, target_return)
        self._until, self._by_evaluation = until, by_evaluation
        self._deadline = time.monotonic() + (self.limits.max_seconds or math.inf)
        self._signal: signal.Signals | None = None
        self._patient_until = -math.inf

    def __enter__(self) -> "Stopper":
        self._stack = ExitStack()
        self._stack.enter_context(signals.handled(self._note))
        self._stack.enter_context(tolerant_output())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        if self._signal and error_type is None:
            signals.interrupt(self._signal)

    def at_once(self) -> bool:
        """Whether to cut the present batch short. Pass it to `collect` as `stop`."""
        return time.monotonic() >= self._deadline + _GRACE_SECONDS

    def limit_reached(self, row: Mapping[str, float]) -> str | None:
        """The part of `reason` that can hold before any batch."""
        if self._signal:
            return self.signal_name
        if self.limits.steps and row["steps"] >= self.limits.steps:
            return "steps"
        if self.limits.iterations and row["iteration"] >= self.limits.iterations:
            return "iterations"
        return "target_return" if self._meets_target(row) else None

    def reason(self, row: Mapping[str, float]) -> str | None:
        """Why to stop after this row of a `Tracker`, or None to go on."""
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

    def _note(self, number: int) -> None:
        if not self._signal:
            self._signal, self._deadline = signal.Signals(number), min(self._deadline, time.monotonic())
            signals.say("Stopping to save. If an env is stuck, send the signal again.")
            return
        # A terminal that closes sends SIGHUP twice: through its shell, and through the kernel.
        is_echo = signal.Signals(number).name == "SIGHUP" and not self.at_once()
        if not is_echo and time.monotonic() >= self._patient_until:
            self._allow_time_to_begin_saving()
            signals.interrupt(number)

    def _allow_time_to_begin_saving(self) -> None:
        """A save holds signals back by itself. This covers the way from the loop to it."""
        self._patient_until = time.monotonic() + _GRACE_SECONDS


class Interval:
    """Whether a count has passed another multiple. With no state to save, a resumed run keeps the beat."""

    def __init__(self, every: int | None, start: int) -> None:
        self._every, self._last = every, start

    def passed(self, count: int) -> bool:
        last, self._last = self._last, count
        return bool(self._every and count // self._every > last // self._every)
