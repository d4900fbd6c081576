"""Settings that change with the step count. They are data, so a config file can hold them."""

from dataclasses import dataclass
from typing import Annotated

from rlkit import checks
from rlkit.errors import UsageError, warn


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


def as_schedule(name: str, value: object) -> float | Linear:
    """Validates a schedule that is given as a number, a `Linear` or the text of either."""
    if not isinstance(value, str):
        return value if isinstance(value, Linear) else checks.number(name, value)
    try:
        match value.split(":"):
            case ["linear", start, end, steps]:
                return Linear(float(start), float(end), float(steps))  # type: ignore[arg-type]
            case [constant]:
                return checks.number(name, float(constant))
    except ValueError:
        pass
    raise UsageError(f"{name} must be a number of at least 0 or linear:START:END:STEPS, not {value!r}")


def as_plain(setting: object) -> object:
    """Returns a setting in the form that files store: a schedule becomes its text."""
    return str(setting) if isinstance(setting, Linear) else setting


def as_fraction_schedule(name: str, value: object) -> float | Linear:
    schedule = as_schedule(name, value)
    for steps in (0, 2**63):
        checks.fraction(name, value_at(schedule, steps))
    return schedule


def learning_rate(schedule: float | Linear, steps: int) -> float:
    if not (lr := value_at(schedule, steps)) and isinstance(schedule, Linear) and steps:
        warn(f"The schedule lr={schedule} has reached 0, so the weights no longer learn.")
    return lr


def value_at(schedule: float | Linear, steps: int) -> float:
    return schedule(steps) if isinstance(schedule, Linear) else schedule


Schedule = Annotated[float | Linear, as_schedule]
FractionSchedule = Annotated[float | Linear, as_fraction_schedule]
