"""Checks and traverses the spaces that rlkit supports, and converts them to and from JSON."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlkit import seeding
from rlkit.adapters.padded_spaces import PaddedEdges, PaddedGraph, PaddedSet
from rlkit.buffers import Array, Tree
from rlkit.errors import UsageError

# gymnasium's classes are generic in their observation and action types, which the user chooses.
Space = gymnasium.Space[Any]
Env = gymnasium.Env[Any, Any]
VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
Info = Mapping[Any, object]
"""An env's info, whose keys need not be strings."""
Path = tuple[Any, ...]
"""The keys that lead to one leaf of a space."""

_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict", "Tuple")


def to_json(space: Any, path: str) -> dict[str, Any]:
    """Describes a gymnasium or old gym space. `path` names the space in the error if it is unsupported."""
    if isinstance(space, PaddedGraph):
        return {"kind": "Graph", "parts": [to_json(part, f"{path}.{key}") for key, part in space.items()]}
    if isinstance(space, PaddedSet):
        item = None if space.item is None else to_json(space.item, f"{path}'s items")
        name = "Edges" if isinstance(space, PaddedEdges) else "Sequence"
        return {"kind": name, "cap": space.cap, "item": item, "is_stacked": space.is_stacked}
    # Classes are matched by name, because old gym's classes are not gymnasium's.
    kind = next((base.__name__ for base in type(space).__mro__ if base.__name__ in _KINDS), None)
    if kind is None:
        raise UsageError(
            f"rlkit cannot take the {type(space).__name__} space at {path}: {space}. "
            f"Wrap the env so that it uses {', '.join(_KINDS)}, or for observations Sequence or Graph."
        )
    if kind == "Dict":
        if path.startswith("action") and not all(isinstance(key, str) for key in space.spaces):
            raise UsageError(f"The keys of the Dict at {path} must be strings, not {list(space.spaces)}.")
        fields = [[str(key), to_json(part, f"{path}[{key!r}]")] for key, part in space.spaces.items()]
        return {"kind": kind, "fields": fields}
    if kind == "Tuple":
        return {"kind": kind, "parts": [to_json(part, f"{path}[{i}]") for i, part in enumerate(space.spaces)]}
    data = {"kind": kind, "dtype": np.dtype(space.dtype).name, "shape": [int(size) for size in space.shape]}
    if kind == "Box":
        return data | {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    if kind == "MultiBinary":
        return data
    sizes = space.n if kind == "Discrete" else space.nvec
    start = np.broadcast_to(getattr(space, "start", 0), space.shape)
    return data | {"sizes": np.asarray(sizes).tolist(), "start": start.tolist()}


def from_json(data: dict[str, Any]) -> Space:
    kind = data["kind"]
    if kind == "Graph":
        return PaddedGraph(*map(from_json, data["parts"]))  # type: ignore[arg-type]
    if kind in ("Sequence", "Edges"):
        item = None if data["item"] is None else from_json(data["item"])
        return (PaddedEdges if kind == "Edges" else PaddedSet)(data["cap"], item, data["is_stacked"])
    if kind == "Dict":
        return Dict([(key, from_json(part)) for key, part in data["fields"]])
    if kind == "Tuple":
        return Tuple([from_json(part) for part in data["parts"]])
    dtype, shape = np.dtype(data["dtype"]).type, tuple(data["shape"])
    if kind == "Box":
        low, high = (np.resize(np.array(data[bound], dtype), shape) for bound in ("low", "high"))
        return Box(low, high, shape, dtype)
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "Discrete":
        return Discrete(data["sizes"], start=data["start"], dtype=dtype)
    return MultiDiscrete(data["sizes"], dtype=dtype, start=data["start"])


def _bound_to_json(bound: Array) -> list[float | str]:
    """Returns a flat list, with a single value if all are equal. Infinity, which JSON lacks, is a string."""
    values = np.ravel(bound)
    values = values[:1] if (values == values[:1]).all() else values
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def children(space: Space) -> list[tuple[str | int, Space]] | None:
    """Returns the keys and subspaces of a Dict or Tuple, and None for any other space."""
    if isinstance(space, Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def without_text(space: Space, path: str = "") -> tuple[Any, list[str]]:
    """Returns the space without its text fields, which no network here can read, and the fields' names."""
    if not isinstance(space, Dict):
        return space, []
    kept, left_out = [], []
    for key, part in space.items():
        if part.dtype is not None and part.dtype.kind in "US":
            left_out.append(f"{path}{key}")
            continue
        part, inner = without_text(part, f"{path}{key}.")
        left_out += inner
        if not inner or part.spaces:
            kept.append((key, part))
    return (Dict(kept) if left_out else space), left_out


def leaf_spaces(space: Space) -> Iterator[Space]:
    """Yields the leaf spaces in the same order as the leaves of an observation's tree."""
    parts = children(space)
    if parts is None:
        yield space
    for _, part in parts or ():
        yield from leaf_spaces(part)


def leaves_by_path(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = children(space)
    if parts is None:
        yield path, space
    for key, part in parts or ():
        yield from leaves_by_path(part, (*path, key))


def nest(space: Space, leaves: Iterator[object]) -> Any:
    """Arranges `leaves` in plain dicts and tuples with the structure of `space`."""
    parts = children(space)
    if parts is None:
        return next(leaves)
    values = {key: nest(part, leaves) for key, part in parts}
    return values if isinstance(space, Dict) else tuple(values.values())


def tree(space: Space, leaves: Iterable[object]) -> Any:
    """Arranges `leaves` as a buffer stores them: a `Tree` for a Dict or Tuple, otherwise the single leaf."""
    nested = nest(space, iter(leaves))
    return nested if children(space) is None else Tree(nested)


def example(space: Space) -> object:
    """Returns zeros with the shapes and dtypes of `space`."""
    return nest(space, (np.zeros(leaf.shape or (), leaf.dtype) for leaf in leaf_spaces(space)))


def choices(space: Space) -> tuple[Array, Array] | None:
    """Returns the number of values and the first value of each discrete part, or None if there are none.

    For a Dict or Tuple, the parts of all its leaves are concatenated.
    """
    if children(space) is not None:
        per_leaf = [pair for leaf in leaf_spaces(space) if (pair := choices(leaf))]
        sizes, starts = ([np.ravel(pair[i]) for pair in per_leaf] for i in (0, 1))
        return (np.concatenate(sizes), np.concatenate(starts)) if per_leaf else None
    if isinstance(space, Discrete):
        return np.array(space.n, np.int64), np.array(space.start, np.int64)
    if isinstance(space, MultiDiscrete):
        return space.nvec.astype(np.int64), space.start.astype(np.int64)
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2), np.zeros(space.shape, np.int64)
    return None


def boxes(space: Space) -> list[Box]:
    return [leaf for leaf in leaf_spaces(space) if isinstance(leaf, Box)]


def seed_spaces(env: Env, seed: int) -> None:
    """Seeds the observation and action spaces, because a scripted opponent often samples from them."""
    seeds = seeding.derive_seeds(seed, seeding.Stream.SPACES, count=2)
    for space, space_seed in zip((env.observation_space, env.action_space), seeds, strict=True):
        space.seed(space_seed)


def outline(space: Space, with_caps: bool = True) -> str:
    """Describes the space briefly, without a Box's bounds. Spaces with equal outlines fit the same model."""
    if isinstance(space, PaddedSet):
        items = "links" if space.item is None else outline(space.item)
        return f"Set({f'up to {space.cap} of ' * with_caps}{items})"
    if isinstance(space, Dict):
        parts = ", ".join(f"{key}: {outline(part, with_caps)}" for key, part in space.spaces.items())
        return f"{'Graph' if isinstance(space, PaddedGraph) else 'Dict'}({parts})"
    if isinstance(space, Tuple):
        return f"Tuple({', '.join(outline(part, with_caps) for part in space.spaces)})"
    return f"Box({space.shape}, {space.dtype})" if isinstance(space, Box) else " ".join(str(space).split())
