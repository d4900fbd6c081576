"""Settings that change with the step count: a line, which a config file can hold, or a Python function."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

from rlkit import checks, user_code
from rlkit.errors import UsageError, describe, warn

_IMPORT_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
# The start of the text of a function that cannot be imported.
_PYTHON_ONLY = "python "
# A function of the progress that is fed this many steps gives far more than any setting should be.
_FAR_STEP, _TOO_LARGE = 10**7, 0.5


@dataclass(frozen=True)
class Linear:
    """Goes from `start` to `end` over the first `steps` env steps, and then stays at `end`."""

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", checks.number("a schedule's start", self.start))
        object.__setattr__(self, "end", checks.number("a schedule's end", self.end))
        object.__setattr__(self, "steps", checks.count("a schedule's steps", self.steps))

    def __call__(self, steps: int) -> float:
        return self.start + (self.end - self.start) * min(1.0, steps / self.steps)

    def __str__(self) -> str:
        return f"linear:{self.start!r}:{self.end!r}:{self.steps}"


@dataclass(frozen=True)
class Function:
    """A user's function of the env steps so far, whose results are checked.

    A module:name is imported only when an algo is made, so that reading a config runs no code.
    """

    setting: str
    source: Callable[[int], float] | str
    high: float = math.inf

    @cached_property
    def _function(self) -> Callable[..., float]:
        source = self.source
        return (
            user_code.resolve(f"schedule for {self.setting}", source) if isinstance(source, str) else source
        )

    @property
    def is_importable(self) -> bool:
        return isinstance(self.source, str) or user_code.is_importable(self.source)

    def __call__(self, steps: int) -> float:
        name, function = f"{self.setting} at step {steps}, from {self},", self._function
        try:
            value = function(steps)
            value = float(value) if getattr(value, "ndim", None) == 0 else value
        except Exception as error:
            raise UsageError(f"{name} failed: {describe(error)}") from error
        return checks.number(name, value, high=self.high)

    def __str__(self) -> str:
        name = self.source if isinstance(self.source, str) else user_code.name_of(self.source)
        return name if self.is_importable else _PYTHON_ONLY + name

    def check(self) -> None:
        """Raises if the function fails at the start, or was clearly written for Stable-Baselines3."""
        message = (
            f"{self.setting} must be a function of the env steps so far, but {self} looks like one of "
            "Stable-Baselines3's progress_remaining, which falls from 1 to 0. Use rlkit.Linear(START, "
            "END, STEPS), or lambda steps: yours(max(0, 1 - steps / STEPS))."
        )
        if "progress" in self._parameter_name():
            raise UsageError(message)
        # A decay over the remaining progress is larger at 1 than at 0. So is a warm-up over steps, but that
        # goes on rising after step 1, and levels off.
        if self(0) >= self(1):
            return
        halfway, far = self._unchecked(_FAR_STEP // 2), self._unchecked(_FAR_STEP)
        if far > _TOO_LARGE and (far > halfway or far == math.inf):
            raise UsageError(f"{message} If it is a warm-up, cap it with min().")
        if self._unchecked(2) <= self(1):
            warn(f"{message} If it does take steps, all is well.")

    def _parameter_name(self) -> str:
        try:
            return next(iter(inspect.signature(self._function).parameters), "")
        except (TypeError, ValueError):  # some callables have no signature
            return ""

    def _unchecked(self, steps: int) -> float:
        try:
            return float(self._function(steps))
        except OverflowError:
            return math.inf
        except Exception:  # it need not be defined beyond the run's end
            return math.nan


def as_schedule(name: str, value: object) -> float | Linear | Function:
    """Validates a schedule that is given as a number, a `Linear`, a function, or the text of one."""
    if isinstance(value, Linear):
        return value
    if isinstance(value, Function):
        return Function(name, value.source)
    if callable(value):
        return Function(name, value)
    if not isinstance(value, str):
        return checks.number(name, value)
    if is_import_name(value):
        return Function(name, value)
    try:
        match value.split(":"):
            case ["linear", start, end, steps]:
                return Linear(float(start), float(end), float(steps))  # type: ignore[arg-type]
            case [constant]:
                return checks.number(name, float(constant))
    except ValueError:
        pass
    raise UsageError(
        f"{name} must be a number of at least 0 or linear:START:END:STEPS, or a function of the steps "
        f"(module:name), not {value!r}"
    )


def is_import_name(value: object) -> bool:
    return isinstance(value, str) and bool(_IMPORT_NAME.fullmatch(value))


def is_function_text(value: object) -> bool:
    """Returns whether `value` is what `as_plain` makes of a function."""
    return is_import_name(value) or (isinstance(value, str) and value.startswith(_PYTHON_ONLY))


def as_plain(setting: object) -> object:
    """Returns a setting in the form that files store: a schedule becomes its text."""
    return str(setting) if isinstance(setting, Linear | Function) else setting


def as_fraction_schedule(name: str, value: object) -> float | Linear | Function:
    if isinstance(schedule := as_schedule(name, value), Function):
        return replace(schedule, high=1.0)
    for steps in (0, 2**63):
        checks.fraction(name, value_at(schedule, steps))
    return schedule


def learning_rate(schedule: float | Linear | Function, steps: int) -> float:
    if not (lr := value_at(schedule, steps)) and callable(schedule) and steps:
        warn(f"The schedule lr={schedule} has reached 0, so the weights no longer learn.")
    return lr


def value_at(schedule: float | Linear | Function, steps: int) -> float:
    return schedule(steps) if callable(schedule) else schedule


Schedule = Annotated[float | Linear | Function, as_schedule]
FractionSchedule = Annotated[float | Linear | Function, as_fraction_schedule]
