"""Finding an env's action masks, and reading them into one flat form. True is legal."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rlkit.adapters import spaces
from rlkit.adapters.mask_forms import Given, by_part, find_given, not_binary, part_sizes
from rlkit.adapters.spaces import Space
from rlkit.buffers import Array
from rlkit.errors import UsageError

METHOD, KEY = NAMES = "action_masks", "action_mask"
"""The usual names of the method and of the key. Each is also taken for the other."""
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

    def getter(self, env: Any) -> Callable[[Any, Any], Any]:
        """A function of observation and info that gives `env`'s raw mask, or None if it gave none."""
        key = self.key
        if self.place == "method":
            method = env_mask_method(env, key) or (lambda: None)
            return lambda *_: method()

        def from_observation(observation: Any, _: Any) -> Any:
            try:
                return observation.get(key)
            except AttributeError:
                return None

        return from_observation if self.place == "observation" else lambda _, info: info.get(key)


def mask_method(get_attribute: Callable[[], Any], name: str) -> Callable[[], Any] | None:
    """What gives the present mask, if the attribute `name` is a mask or a method that needs no argument."""
    found = get_attribute()
    if not callable(found):
        is_setting = found is None or isinstance(found, bool | str)
        return None if is_setting else get_attribute
    if name == KEY:
        try:
            inspect.signature(found).bind()
        except TypeError:  # such as Taxi's action_mask(state)
            return None
    return found  # type: ignore[no-any-return]


def env_mask_method(env: Any, name: str) -> Callable[[], Any] | None:
    return mask_method(lambda: env.get_wrapper_attr(name), name) if env.has_wrapper_attr(name) else None


def find_mask_source(env: Any, observation: Any, info: Any, key: str | None = None) -> MaskSource | None:
    """Where and how `env` gives its masks, from what a reset returned and perhaps the user's own key."""
    source = _find_place(env, info, key)
    if source is None or len(part_sizes(env.action_space)) < 2:
        return source
    raw = source.getter(env)(observation, info)
    return replace(source, given=find_given(raw, env.action_space, f"the mask from {source}"))


def _find_place(env: Any, info: Any, key: str | None) -> MaskSource | None:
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


def _observation_keys(env: Any) -> list[Any]:
    return [name for name, _ in spaces.children(env.observation_space) or ()]


def refuse_ambiguous_mask(env: Any, observation: Any, info: Any) -> None:
    """For an env without other masks.

    Tianshou's are under `mask`, but so are image and padding masks. One deeper down may be an opponent's.
    """
    for place, whole in (("observation", observation), ("info", info)):
        for keys, raw in _entries(whole):
            is_nested = len(keys) > 1 and keys[-1] in NAMES
            if (is_nested or keys == (AMBIGUOUS_KEY,)) and _is_mask(raw, env.action_space):
                fix = f"move it to the top of the {place}"
                fix = fix if is_nested else f"pass mask_key={AMBIGUOUS_KEY!r} (--mask-key {AMBIGUOUS_KEY})"
                raise UsageError(
                    f"{place}{''.join(f'[{key!r}]' for key in keys)} has the shape and values of an action "
                    f"mask. If it is one, {fix}. If not, pass masks=False (--no-masks)."
                )


def _entries(whole: Any, depth: int = 4) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value in nested dicts and tuples, after its keys. `depth` ends an info that holds itself."""
    items = whole.items() if isinstance(whole, Mapping) else enumerate(whole) if type(whole) is tuple else ()
    for key, value in items if depth else ():
        yield (key,), value
        yield from (((key, *keys), inner) for keys, inner in _entries(value, depth - 1))


def _is_mask(raw: Any, action_space: Space) -> bool:
    try:
        source = MaskSource("info", KEY, find_given(raw, action_space, "it"))
        MaskReader(action_space, source).read(raw)
    except UsageError:
        return False
    return True


def refuse_late_masks(info: Mapping[Any, Any]) -> None:
    """For a step's info, of an env whose reset gave no masks."""
    for key in NAMES:
        if key in info:
            raise UsageError(
                f"info[{key!r}] comes from step but not from reset. Return it from both, add a method "
                "action_masks(), or train without masks (masks=False, --no-masks)"
            )


def mask_shapes(action_space: Space, source: MaskSource | None = None) -> list[tuple[int, ...]]:
    """The shape of each part's mask. A flat mask is all of them, side by side."""
    if not (sizes := part_sizes(action_space)):
        raise UsageError(f"Masks do not apply to {action_space}.")
    given = (source and source.given) or [()] * len(sizes)
    return [tuple(sizes[axis] for axis in (*parents, part)) for part, parents in enumerate(given)]


def mask_spans(shapes: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    """Where each part's mask starts and ends in a flat one."""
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
        """For a final observation, give the mask before it as `stand_in` for what is empty or missing.

        Nothing is chosen there, but a value may be bootstrapped, and actions that are never legal have none.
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
            flat = np.concatenate([self._fitted(masks.get(i), i) for i in range(len(self._shapes))])
        legal: Array = flat == 1
        if flat.dtype != bool and np.count_nonzero(legal) != np.count_nonzero(flat):
            raise not_binary(raw, self._name)
        return legal

    def _fitted(self, mask: Array | None, part: int) -> Array:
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
        """A table may have empty rows, but only for choices that are not legal themselves."""
        tables = [mask[a:b].reshape(shape) for (a, b), shape in zip(self._spans, self._shapes, strict=True)]
        for part, parents in enumerate(self._given):
            if not (is_empty := ~tables[part].any(-1)).any():
                continue
            earlier = list(parents)
            for parent in earlier:
                earlier += [other for other in self._given[parent] if other not in earlier]
            # The product of the earlier tables counts the legal ways to each row.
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
