"""The flag for episodes that do not end, which every command that plays episodes has."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepLimitFlags:
    step_limit: int | None = None
    """Cut an episode after this many steps. Default: far beyond those of training and the env's own limit."""
