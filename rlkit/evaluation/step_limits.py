"""The step limit that cuts off endless episodes, because a greedy policy can loop for ever."""

from collections.abc import Callable
from dataclasses import dataclass

from rlkit.adapters.spaces import Env, VectorEnv
from rlkit.adapters.wrappers import all_layers, remote_caller
from rlkit.errors import warn

_MIN_LIMIT = 5_000
_DEFAULT_LIMIT = 100_000
_TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"
# Keywords of envs that enforce a time limit themselves. ALE counts frames, at least one per step.
_TIME_LIMIT_KEYWORDS = "max_episode_steps", "max_num_frames_per_episode"

OnCut = Callable[[int], object]
"""Called with the step limit whenever an episode is cut."""


@dataclass(frozen=True)
class StepLimit:
    """The user's step limit, or else a default derived from the longest training episode."""

    user_limit: int | None
    longest_episode: int | None

    def for_env(self, env: Env | VectorEnv) -> int:
        if self.user_limit:
            return self.user_limit
        longest = self.longest_episode
        # Long episodes get a smaller margin, because they often come from random play and because every
        # endless episode runs to the limit.
        limit = min(10 * longest, 2 * longest + 10_000) if longest else _DEFAULT_LIMIT
        return max(limit, _MIN_LIMIT, _time_limit(env))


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


def _time_limit(env: Env | VectorEnv) -> int:
    """Returns the env's time limit, or 0 if it declares none."""
    limits: list[object] = []
    for layer in all_layers(env):
        spec = getattr(layer, "spec", None)
        limits += getattr(spec, "max_episode_steps", None), getattr(layer, _TIME_LIMIT_ATTRIBUTE, None)
        limits += map(getattr(spec, "kwargs", {}).get, _TIME_LIMIT_KEYWORDS)
    if (call := remote_caller(env)) and all(call("has_wrapper_attr", _TIME_LIMIT_ATTRIBUTE)):
        limits += call("get_wrapper_attr", _TIME_LIMIT_ATTRIBUTE)
    return max((limit for limit in limits if isinstance(limit, int)), default=0)
