"""Overrides of a sampler's `env_args`, and how a checkpoint stores them."""

import copy
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from rlkit.buffers.storable import is_plain_data
from rlkit.errors import warn


class StageArgs(dict[str, object]):
    """A curriculum's overrides, which the sampler does not save.

    The curriculum sets them again on resuming, because its stages may have been edited in the meantime.
    """


class _State(TypedDict):
    data: dict[str, object]
    objects: list[str]
    """The keys whose values are Python objects, which a checkpoint cannot hold."""


class Overrides:
    """The arguments of the last call to `override_env_args`. `given` is None before the first call."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        # Copy the values, so that a list that the caller later modifies is detected as a change.
        self.env_args = {key: copy.deepcopy(v) if is_plain_data(v) else v for key, v in (given or {}).items()}
        self._is_saved = given is not None and not isinstance(given, StageArgs)

    def differ_from(self, other: "Overrides") -> bool:
        return not _same(self.env_args, other.env_args)

    def state_dict(self) -> _State | None:
        data = {key: value for key, value in self.env_args.items() if is_plain_data(value)}
        objects = [key for key in self.env_args if key not in data]
        return {"data": data, "objects": objects} if self._is_saved else None

    def resumed(self, state: _State | None) -> "Overrides":
        """Returns the overrides saved in `state`. Python objects are taken from the current overrides."""
        if state is None:
            return self
        if lost := [key for key in state["objects"] if key not in self.env_args]:
            warn(
                f"A checkpoint cannot hold the overridden env args {lost}, which are Python objects. "
                "Call override_env_args with them again, best before resuming."
            )
            return self  # the other overrides may make no sense without them
        return Overrides(state["data"] | {key: self.env_args[key] for key in state["objects"]})


def _same(first: Any, second: Any) -> bool:
    """Like `==`, but returns a single bool for arrays, including nested ones."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "shape") or hasattr(second, "shape"):
        return np.array_equal(first, second)
    return bool(first == second)
