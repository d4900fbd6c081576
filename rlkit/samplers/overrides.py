"""The keywords that a sampler lays over its `env_args`, and how a checkpoint keeps them."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.errors import warn


class StageArgs(dict[str, Any]):
    """A curriculum's overrides, which the sampler does not save. The curriculum sets them again on resuming,
    from stages that may have been edited meanwhile."""


class Overrides:
    """What `override_env_args` was last `given`, which is None until it has been called."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        # EnvPool, so that a list that the caller goes on to change counts as another value.
        self.env_args = {key: copy.deepcopy(v) if _is_data(v) else v for key, v in (given or {}).items()}
        self._is_saved = given is not None and not isinstance(given, StageArgs)

    def differ_from(self, other: "Overrides") -> bool:
        return not _same(self.env_args, other.env_args)

    def state_dict(self) -> dict[str, Any] | None:
        data = {key: value for key, value in self.env_args.items() if _is_data(value)}
        objects = [key for key in self.env_args if key not in data]
        return {"data": data, "objects": objects} if self._is_saved else None

    def resumed(self, state: Mapping[str, Any] | None) -> "Overrides":
        """Those of `state`. Objects that it could not hold are taken from the present ones."""
        if state is None:
            return self
        if lost := [key for key in state["objects"] if key not in self.env_args]:
            warn(
                f"A checkpoint cannot hold the overridden env args {lost}, which are Python objects. "
                "Call override_env_args with them again, best before resuming."
            )
            return self  # the rest may make no sense without them
        return Overrides(state["data"] | {key: self.env_args[key] for key in state["objects"]})


def _is_data(value: Any) -> bool:
    """Whether a checkpoint gives it back as it was."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (str, bool, int, float)


def _same(first: Any, second: Any) -> bool:
    """`==`, but with one answer for arrays."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "shape") or hasattr(second, "shape"):
        return np.array_equal(first, second)
    return bool(first == second)
