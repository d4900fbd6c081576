"""Where an episode that does not end is cut. A greedy policy can walk in a circle for ever."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlkit.adapters.wrappers import all_layers, remote_caller
from rlkit.errors import warn

_LEAST = 5_000
_WITHOUT_TRAINING = 100_000
_WRAPPERS_LIMIT = "_max_episode_steps"
# Of envs that keep their own time. ALE counts frames, of which a step has at least one.
_KEYWORDS = "max_episode_steps", "max_num_frames_per_episode"

OnCut = Callable[[int], object]
"""Gets the limit, whenever that has cut an episode."""


@dataclass(frozen=True)
class StepLimit:
    """The limit that the user has `given`, or one that follows from training's `longest_episode`."""

    given: int | None
    longest_episode: int | None

    def for_env(self, env: Any) -> int:
        if self.given:
            return self.given
        longest = self.longest_episode
        # Long episodes get a smaller margin. They are often random play's, and every endless one costs it.
        limit = min(10 * longest, 2 * longest + 10_000) if longest else _WITHOUT_TRAINING
        return max(limit, _LEAST, _time_limit(env))


class CutWarning:
    """An `OnCut` that warns the first time."""

    def __init__(self, setting: str = "step_limit (--step-limit)") -> None:
        self._setting, self._has_warned = setting, False

    def __call__(self, limit: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"An episode had not ended after {limit:,} steps, so it was cut, and counts with its return "
                f"so far. The policy may be going in a circle. To cut sooner or later, set {self._setting}."
            )


def _time_limit(env: Any) -> int:
    """The env's own, or 0 if it declares none."""
    limits: list[Any] = []
    for layer in all_layers(env):
        spec = getattr(layer, "spec", None)
        limits += getattr(spec, "max_episode_steps", None), getattr(layer, _WRAPPERS_LIMIT, None)
        limits += map(getattr(spec, "kwargs", {}).get, _KEYWORDS)
    if (call := remote_caller(env)) and all(call("has_wrapper_attr", _WRAPPERS_LIMIT)):
        limits += call("get_wrapper_attr", _WRAPPERS_LIMIT)
    return max((limit for limit in limits if isinstance(limit, int)), default=0)
