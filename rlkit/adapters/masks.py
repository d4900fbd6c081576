"""Finding an env's action masks, and reading them into one flat form. True is legal."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Space

from rlkit.adapters import spaces
from rlkit.buffers import Array
from rlkit.errors import UsageError

METHOD = "action_masks"
DEFAULT_KEY = "action_mask"


@dataclass(frozen=True)
class MaskSource:
    place: Literal["method", "observation", "info"]
    key: str

    def __str__(self) -> str:
        return f"env.{self.key}()" if self.place == "method" else f"{self.place}[{self.key!r}]"

    def getter(self, env: Any) -> Callable[[Any, Any], Any]:
        """A function of observation and info that gives `env`'s raw mask, or None if it gave none."""
        key = self.key
        if self.place == "observation":
            return lambda observation, _: observation.get(key)
        if self.place == "info":
            return lambda _, info: info.get(key)
        method = env.get_wrapper_attr(key)
        return (lambda *_: method()) if callable(method) else (lambda *_: env.get_wrapper_attr(key))


def find_mask_source(env: Any, info: Any, key: str | None = None) -> MaskSource | None:
    """Where `env` keeps its masks, given the `info` of a reset and perhaps the user's own key."""
    if spaces.choices(env.action_space) is None:
        if key is None:
            return None
        raise UsageError(f"The mask key {key!r} was given, but masks do not apply to {env.action_space}.")
    if key is None and env.has_wrapper_attr(METHOD) and env.get_wrapper_attr(METHOD) is not None:
        return MaskSource("method", METHOD)
    observation_keys = [name for name, _ in spaces.children(env.observation_space) or ()]
    wanted = DEFAULT_KEY if key is None else key
    if wanted in observation_keys:
        return MaskSource("observation", wanted)
    if wanted in info:
        return MaskSource("info", wanted)
    if key is not None:
        raise UsageError(
            f"The mask key {key!r} is in neither the observation (keys: {observation_keys}) "
            f"nor the info from reset (keys: {list(info)})."
        )
    return None


def mask_sizes(action_space: Space[Any]) -> list[int]:
    """The number of mask entries for each part of an action."""
    choices = spaces.choices(action_space)
    if choices is None:
        raise UsageError(f"Masks do not apply to {action_space}.")
    return [int(size) for size in choices[0].flat]


class MaskReader:
    """Checks a raw mask and flattens it to 0s and 1s of one byte each."""

    def __init__(self, action_space: Space[Any], source: MaskSource | None = None) -> None:
        self._name = f"the mask from {source}" if source else "the mask"
        self._space = action_space
        self._sizes = mask_sizes(action_space)
        self._shape = (sum(self._sizes),)
        self._spans = list(itertools.pairwise(itertools.accumulate(self._sizes, initial=0)))

    def read(self, raw: Any, final: bool = False) -> Array:
        """Nothing is chosen on a `final` observation, so there the mask may be empty or missing."""
        if raw is None:
            if final:
                return np.ones(self._shape, bool)
            raise UsageError(f"{self._name} is missing. Only an episode's last observation may lack one")
        is_flat_bytes = type(raw) is np.ndarray and raw.shape == self._shape and raw.itemsize == 1
        mask: Array = raw if is_flat_bytes else self._flatten(raw)
        # For one small mask, the methods of bytes are several times faster than numpy's.
        entries = mask.tobytes()
        if entries.translate(None, b"\0\1"):
            raise _not_binary(raw)
        for start, end in self._spans:
            if entries.find(1, start, end) < 0:
                if not final:
                    part = f" for part {self._spans.index((start, end))}" if len(self._spans) > 1 else ""
                    raise UsageError(f"{self._name} has no legal action{part}. Allow one, or end the episode")
                mask = mask.copy()
                mask[start:end] = 1
        return mask

    def _flatten(self, raw: Any) -> Array:
        parts = _rows(raw)
        lengths = [len(part) for part in parts]
        if lengths != self._sizes and lengths != list(self._shape):
            found = f"shape {np.shape(raw)}" if len(set(lengths)) < 2 else f"arrays of lengths {lengths}"
            split = f", or one array for each part, of lengths {self._sizes}" if len(self._sizes) > 1 else ""
            raise UsageError(f"{self._name} has {found}, but {self._space} needs shape {self._shape}{split}")
        flat = np.concatenate(parts)
        legal: Array = flat == 1
        if flat.dtype != bool and np.count_nonzero(legal) != np.count_nonzero(flat):
            raise _not_binary(raw)
        return legal


def _rows(raw: Any) -> list[Array]:
    """The innermost arrays of a nested mask."""
    if not isinstance(raw, list | tuple):
        raw = np.atleast_1d(raw)
    if len(raw) == 0 or (not isinstance(raw[0], list | tuple) and np.ndim(raw[0]) == 0):
        return [np.asarray(raw)]
    return [row for part in raw for row in _rows(part)]


def _not_binary(raw: Any) -> UsageError:
    return UsageError(f"the mask must hold only 1 or true (legal) and 0 or false, but is {raw!r:.200}")
