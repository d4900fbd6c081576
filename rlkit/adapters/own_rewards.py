"""The rewards beneath a normaliser. Scaled ones can train an agent, but have no fixed unit to score it in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.adapters import values
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.layers import is_a, local_envs, wrapper_chain
from rlkit.adapters.wrappers import reward_normalizers
from rlkit.buffers import Array


class _Tap:
    """Stands in for a step method, and adds up its rewards, as an action repeat calls it several times."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step, self.total = step, np.zeros(1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        self.total = self.total + as_numbers(result[1], "the reward").ravel()
        return result


class OwnRewards:
    """Steps a single or vector env, and notes the rewards that its innermost reward normaliser was given."""

    def __init__(self, env: Any, taps: list[_Tap]) -> None:
        self._env, self._taps = env, taps

    @classmethod
    def of(cls, env: Any) -> "OwnRewards | None":
        """None for an env without a normaliser that still updates."""
        inner = local_envs(env)
        if any(reward_normalizers(wrapper_chain(one)) for one in inner):
            return cls(env, [_tap(one) for one in inner])
        return cls(env, [_tap(env)]) if reward_normalizers(wrapper_chain(env)) else None

    def step(self, action: Any) -> Any:
        for tap in self._taps:
            tap.total = np.zeros(1)
        return self._env.step(action)

    @property
    def latest(self) -> Array:
        """One for each env."""
        return np.concatenate([tap.total for tap in self._taps])


def step_for_scoring(env: Any) -> Callable[[Any], Any]:
    """A single env's `step`, with the reward from beneath any normaliser."""
    if not (own := OwnRewards.of(env)):
        return env.step  # type: ignore[no-any-return]

    def step(action: Any) -> tuple[Any, ...]:
        observation, _, *rest = values.five_values(own.step(action))
        return observation, own.latest, *rest

    return step


def _tap(env: Any) -> _Tap:
    """Beneath the innermost normaliser, or on `env` itself if it has none."""
    name = "step"
    if normalizers := reward_normalizers(wrapper_chain(env)):
        normalizer, env, *_ = wrapper_chain(normalizers[-1])
        name = "step_wait" if is_a(normalizer, "VecNormalize") else "step"
    if not isinstance(tap := getattr(env, name), _Tap):
        setattr(env, name, tap := _Tap(tap))
    return tap
