"""Finds an env's action masks, and converts them to one flat form in which True means legal."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rlkit.adapters import spaces
from rlkit.adapters.mask_forms import Given, by_part, find_given, not_binary, part_sizes
from rlkit.adapters.spaces import Env, Info, Space
from rlkit.buffers import Array
from rlkit.errors import UsageError

METHOD, KEY = NAMES = "action_masks", "action_mask"
"""The usual names of the mask method and of the mask key. Either name is accepted in either role."""
AMBIGUOUS_KEY = "mask"
_USUAL_PLACES = (
    ("method", METHOD),
    ("observation", KEY),
    ("info", KEY),
    ("observation", METHOD),
    ("info", METHOD),
    ("method", KEY),
)


@dataclass(frozen=True)
class MaskSource:
    place: Literal["method", "observation", "info"]
    key: str
    given: Given = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "given", tuple(map(tuple, self.given)))

    def __str__(self) -> str:
        return f"env.{self.key}()" if self.place == "method" else f"{self.place}[{self.key!r}]"

    def getter(self, env: Any) -> Callable[[object, Info], Any]:
        """Returns a function from an observation and info to `env`'s raw mask, which is None if missing."""
        key = self.key
        if self.place == "method":
            method = env_mask_method(env, key) or (lambda: None)
            return lambda *_: method()

        def from_observation(observation: Any, _: Info) -> object:
            try:
                return observation.get(key)
            except AttributeError:
                return None

        return from_observation if self.place == "observation" else lambda _, info: info.get(key)


def mask_method(get_attribute: Callable[[], object], name: str) -> Callable[[], object] | None:
    """Returns a getter for the current mask, if attribute `name` is a mask or a zero-argument method."""
    attribute = get_attribute()
    if not callable(attribute):
        is_setting = attribute is None or isinstance(attribute, bool | str)
        return None if is_setting else get_attribute
    if name == KEY:
        try:
            inspect.signature(attribute).bind()
        except TypeError:  # such as Taxi's action_mask(state)
            return None
    return attribute


def env_mask_method(env: Env, name: str) -> Callable[[], object] | None:
    return mask_method(lambda: env.get_wrapper_attr(name), name) if env.has_wrapper_attr(name) else None


def find_mask_source(env: Env, observation: object, info: Info, key: str | None = None) -> MaskSource | None:
    """Finds where and in what form `env` provides masks, from a reset's result and an optional `key`."""
    source = _find_place(env, info, key)
    if source is None or len(part_sizes(env.action_space)) < 2:
        return source
    raw = source.getter(env)(observation, info)
    return replace(source, given=find_given(raw, env.action_space, f"the mask from {source}"))


def _find_place(env: Env, info: Info, key: str | None) -> MaskSource | None:
    if spaces.choices(env.action_space) is None:
        if key is None:
            return None
        raise UsageError(f"The mask key {key!r} was given, but masks do not apply to {env.action_space}.")
    keys = {"observation": _observation_keys(env), "info": info}
    for place, name in _USUAL_PLACES if key is None else (("observation", key), ("info", key)):
        if env_mask_method(env, name) if place == "method" else name in keys[place]:
            return MaskSource(place, name)  # type: ignore[arg-type]
    if key is not None:
        raise UsageError(
            f"The mask key {key!r} is in neither the observation (keys: {keys['observation']}) "
            f"nor the info from reset (keys: {list(info)})."
        )
    return None


def _observation_keys(env: Env) -> list[str | int]:
    return [name for name, _ in spaces.children(env.observation_space) or ()]


def refuse_ambiguous_mask(env: Env, observation: object, info: Info) -> None:
    """For an env in which no mask was found, raises if the observation or info seems to hold one.

    Tianshou uses the key `mask`, but so do image and padding masks. A nested mask may be an opponent's.
    """
    for place, root in (("observation", observation), ("info", info)):
        for keys, raw in _entries(root):
            is_nested = len(keys) > 1 and keys[-1] in NAMES
            if (is_nested or keys == (AMBIGUOUS_KEY,)) and _is_mask(raw, env.action_space):
                fix = f"move it to the top of the {place}"
                fix = fix if is_nested else f"pass mask_key={AMBIGUOUS_KEY!r} (--mask-key {AMBIGUOUS_KEY})"
                raise UsageError(
                    f"{place}{''.join(f'[{key!r}]' for key in keys)} has the shape and values of an action "
                    f"mask. If it is one, {fix}. If not, pass masks=False (--no-masks)."
                )


def _entries(root: object, depth: int = 4) -> Iterator[tuple[tuple[object, ...], object]]:
    """Yields the key path and value of each nested entry. `depth` guards against cycles in an info."""
    items = root.items() if isinstance(root, Mapping) else enumerate(root) if type(root) is tuple else ()
    for key, value in items if depth else ():
        yield (key,), value
        yield from (((key, *keys), inner) for keys, inner in _entries(value, depth - 1))


def _is_mask(raw: object, action_space: Space) -> bool:
    try:
        source = MaskSource("info", KEY, find_given(raw, action_space, "it"))
        MaskReader(action_space, source).read(raw)
    except UsageError:
        return False
    return True


def refuse_late_masks(info: Info) -> None:
    """For an env whose reset returned no mask, raises if a step's info has one."""
    for key in NAMES:
        if key in info:
            raise UsageError(
                f"info[{key!r}] comes from step but not from reset. Return it from both, add a method "
                "action_masks(), or train without masks (masks=False, --no-masks)"
            )


def mask_shapes(action_space: Space, source: MaskSource | None = None) -> list[tuple[int, ...]]:
    """Returns the shape of each action part's mask. A flat mask is the concatenation of these masks."""
    if not (sizes := part_sizes(action_space)):
        raise UsageError(f"Masks do not apply to {action_space}.")
    given = (source and source.given) or [()] * len(sizes)
    return [tuple(sizes[axis] for axis in (*parents, part)) for part, parents in enumerate(given)]


def mask_spans(shapes: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    """Returns the start and end of each part's mask within a flat mask."""
    return list(itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0)))


class MaskReader:
    """Checks a raw mask and flattens it to 0s and 1s of one byte each."""

    def __init__(self, action_space: Space, source: MaskSource | None = None) -> None:
        self._name = f"the mask from {source}" if source else "the mask"
        self._space, self._given = action_space, source.given if source else ()
        self._shapes = mask_shapes(action_space, source)
        self._spans = mask_spans(self._shapes)
        self._shape = (self._spans[-1][1],)

    def read(self, raw: Any, stand_in: Array | None = None) -> Array:
        """Returns the flat mask. For a final observation, pass the previous mask as `stand_in`.

        `stand_in` replaces a missing mask or a part without legal actions. No action is chosen there, but a
        value may be bootstrapped, and actions that are never legal have no meaningful value.
        """
        if raw is None:
            if stand_in is not None:
                return stand_in
            raise UsageError(f"{self._name} is missing. Only an episode's last observation may lack one")
        is_flat_bytes = type(raw) is np.ndarray and raw.shape == self._shape and raw.itemsize == 1
        mask: Array = raw if is_flat_bytes else self._flatten(raw)
        # For one small mask, the methods of bytes are several times faster than numpy's.
        entries = mask.tobytes()
        if entries.translate(None, b"\0\1"):
            raise not_binary(raw, self._name)
        for start, end in self._spans:
            if entries.find(1, start, end) < 0:
                if stand_in is None:
                    part = f" for part {self._spans.index((start, end))}" if len(self._spans) > 1 else ""
                    raise UsageError(f"{self._name} has no legal action{part}. Allow one, or end the episode")
                mask = mask.copy()
                mask[start:end] = stand_in[start:end]
        if self._given and stand_in is None:
            self._check_for_dead_ends(mask)
        return mask

    def _flatten(self, raw: Any) -> Array:
        is_numbers = isinstance(raw, np.ndarray) and raw.dtype.kind in "biuf"
        if is_numbers and (raw.shape if len(self._shapes) > 1 else (raw.size,)) == self._shape:
            flat = raw.ravel()
        else:
            masks = by_part(raw, self._space, self._name)
            flat = np.concatenate([self._flatten_part(masks.get(i), i) for i in range(len(self._shapes))])
        legal: Array = flat == 1
        if flat.dtype != bool and np.count_nonzero(legal) != np.count_nonzero(flat):
            raise not_binary(raw, self._name)
        return legal

    def _flatten_part(self, mask: Array | None, part: int) -> Array:
        shape = self._shapes[part]
        if mask is None or mask.ndim == 1:
            return np.broadcast_to(True if mask is None else mask, shape).ravel()
        if [size for size in mask.shape if size > 1] != [size for size in shape if size > 1]:
            raise UsageError(
                f"{self._name} has shape {mask.shape} for part {part}, but needs shape {shape}, as it "
                "had after the first reset"
            )
        return mask.ravel()

    def _check_for_dead_ends(self, mask: Array) -> None:
        """Raises if a dependent part has no legal action after a legal choice of the parts it depends on."""
        tables = [mask[a:b].reshape(shape) for (a, b), shape in zip(self._spans, self._shapes, strict=True)]
        for part, parents in enumerate(self._given):
            if not (is_empty := ~tables[part].any(-1)).any():
                continue
            earlier = list(parents)
            for parent in earlier:
                earlier += [other for other in self._given[parent] if other not in earlier]
            # The product of the earlier tables counts the legal ways to reach each row of this table.
            operands: list[Any] = []
            for other in earlier:
                axes = [earlier.index(axis) for axis in (*self._given[other], other)]
                operands += tables[other].astype(np.float32), axes
            ways = np.einsum(*operands, list(range(len(parents))), optimize=len(earlier) > 2)
            if (dead := is_empty & (ways > 0)).any():
                raise UsageError(
                    f"{self._name} has no legal action for part {part} after the legal choice "
                    f"{np.argwhere(dead)[0].tolist()} of parts {list(parents)}. Allow one, or mask that"
                )
