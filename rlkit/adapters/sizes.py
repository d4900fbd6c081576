"""The sizes of a spec's sets and lists, which weights that are shared among the items do not depend on."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from rlkit.adapters import spaces
from rlkit.adapters.mask_forms import part_sizes
from rlkit.adapters.padded_spaces import PaddedGraph, PaddedSet
from rlkit.adapters.padding import count_items
from rlkit.adapters.spaces import Path, Space, leaves_by_path
from rlkit.adapters.spec import OBSERVATION, EnvSpec
from rlkit.buffers import Tree
from rlkit.errors import UsageError


class Pick(NamedTuple):
    """A list of candidates in the observation, and the part of the action that picks one of them."""

    observation: Path
    action: Path


class Sizes:
    """Reads and changes the sizes that are free in `spec`: those of its padded sets and of the `pick`."""

    def __init__(self, spec: EnvSpec, pick: Pick | None, are_caps_free: bool = True) -> None:
        self._spec, self.pick = spec, pick
        if pick and not (
            len(getattr(dict(leaves_by_path(spec.observation_space)).get(pick.observation), "shape", ())) == 2
            and isinstance(dict(leaves_by_path(spec.action_space)).get(pick.action), Discrete)
        ):
            self.pick = pick = None  # it belongs to another kind of env
        self.free: dict[Path, Box] = {
            path: leaf
            for path, leaf in leaves_by_path(spec.observation_space)
            if (are_caps_free and isinstance(leaf, PaddedSet)) or (pick and path == pick.observation)
        }
        self.current = tuple(leaf.shape[0] for leaf in self.free.values())

    def spec_at(self, sizes: tuple[int, ...]) -> EnvSpec:
        spec, by_path = self._spec, dict(zip(self.free, sizes, strict=True))
        if sizes == self.current:
            return spec
        picked = {self.pick.action: by_path[self.pick.observation]} if self.pick else {}
        return replace(
            spec,
            observation_space=_resized(spec.observation_space, by_path),
            action_space=_resized(spec.action_space, picked),
        )

    def of_spec(self, other: EnvSpec) -> tuple[int, ...]:
        """Returns the sizes in `other`. A part that it lacks, or that is of another kind, keeps its size."""
        observed = dict(leaves_by_path(other.observation_space))
        return tuple(
            theirs.shape[0] if isinstance(theirs := observed.get(path), Box) and theirs.shape else size
            for path, size in zip(self.free, self.current, strict=True)
        )

    def for_acting_in(self, other: EnvSpec) -> tuple[int, ...]:
        """Like `of_spec`, but for an env whose sets have no caps. The action tells the candidates' number."""
        sizes = dict(zip(self.free, self.current, strict=True))
        if self.pick:
            action = dict(leaves_by_path(other.action_space)).get(self.pick.action)
            sizes |= {self.pick.observation: int(action.n)} if isinstance(action, Discrete) else {}
        return tuple(sizes.values())

    def to_hold(self, observation: object, is_batch: bool = False, mask: object = None) -> tuple[int, ...]:
        """Returns the sizes for a raw observation. A cap that is too small doubles until it suffices.

        Where the pick has a `mask` of its own, that mask's length is the number of candidates.
        """
        sizes = []
        for path, size in zip(self.free, self.current, strict=True):
            is_picked = self.pick and path == self.pick.observation
            # What cannot be read keeps its size, so that the reader explains what is wrong with it.
            with suppress(UsageError, LookupError, TypeError, ValueError, AttributeError):
                count, is_exact = _count(observation, self._spec.observation_space, path, is_batch)
                if is_picked and not is_exact and (n_actions := self._n_masked(mask, is_batch)):
                    count, is_exact = max(count, n_actions), True
                if is_exact and count:
                    size = count
                while size < count:
                    size = count if is_picked else 2 * size
            sizes.append(size)
        return tuple(sizes)

    def grown_for(self, observation: object) -> tuple[int, ...]:
        """Raises the caps that are too small for what a policy observes. The action fixes the candidates'."""
        needed = self.to_hold({OBSERVATION: observation} if self._spec.has_state else observation)
        return tuple(
            old if self.pick and path == self.pick.observation else max(old, new)
            for path, old, new in zip(self.free, self.current, needed, strict=True)
        )

    def _n_masked(self, mask: Any, is_batch: bool) -> int:
        """Returns the number of candidates that `mask` covers, or 0 if it does not tell."""
        assert self.pick
        with suppress(LookupError, TypeError, ValueError):
            if is_batch and not isinstance(mask, Mapping | tuple):
                mask = mask[0]
            if not isinstance(mask, Mapping | tuple | list) or not self.pick.action:
                parts = sum(part_sizes(self._spec.action_space))
                others = parts - self.free[self.pick.observation].shape[0]
                return 0 if self._spec.mask_given else max(0, np.shape(mask)[-1] - others)
            part: Any = mask
            for key in self.pick.action:
                part = part[key]
            return int(np.shape(part)[-1])
        return 0


def _count(value: Any, space: Any, path: Path, is_batch: bool) -> tuple[int, bool]:
    """Returns the most items at `path` in `value`, and whether they fill an array that cannot be padded."""
    if is_batch and (isinstance(value, list) or (isinstance(value, tuple) and not isinstance(space, Tuple))):
        return max(_count(each, space, path, False) for each in value)
    if hasattr(value, "edge_links"):
        if path == ("edges",):
            return 0 if value.edge_links is None else len(value.edge_links), False
        return count_items(space.nodes, value.nodes, ""), False
    if path:
        return _count(
            value[str(path[0]) if isinstance(value, Tree) else path[0]], space[path[0]], path[1:], is_batch
        )
    is_set = isinstance(space, PaddedSet)
    shape = tuple(getattr(value, "shape", ()) if is_set else np.shape(value))
    if len(shape) == 2 + is_batch and shape[-1] == space.shape[1]:
        return shape[-2], True
    if not is_set:
        raise ValueError
    return count_items(space, value[0] if is_batch else value, ""), False


def _resized(space: Any, sizes: Mapping[Path, int], path: Path = ()) -> Any:
    if (parts := spaces.children(space)) is not None:
        resized = {key: _resized(part, sizes, (*path, key)) for key, part in parts}
        kinds: dict[type, Callable[[], Space]] = {
            PaddedGraph: lambda: PaddedGraph(*resized.values()),
            Dict: lambda: Dict(list(resized.items())),  # type: ignore[arg-type]
            Tuple: lambda: Tuple(resized.values()),
        }
        return kinds[type(space)]()
    if path not in sizes:
        return space
    if isinstance(space, PaddedSet):
        return space.with_cap(sizes[path])
    if isinstance(space, Discrete):
        return Discrete(sizes[path], start=space.start, dtype=space.dtype)
    shape = sizes[path], space.shape[1]
    low, high = (np.broadcast_to(bound, shape) for bound in (space.low.min(0), space.high.max(0)))
    return Box(low, high, shape, space.dtype)
