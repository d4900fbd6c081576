"""The fixed-size spaces that stand for gymnasium's `Sequence` and `Graph` in buffers and networks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Graph, Sequence, Tuple, flatdim

from rlkit import checks
from rlkit.buffers import Array
from rlkit.errors import UsageError
from rlkit.key_values import parse_env_args

# Node numbers are stored as float32, which holds whole numbers exactly up to here.
_MAX_NODES = 2**24


def _checked_cap(name: str, value: object) -> int | dict[str, int]:
    if isinstance(value, str) and "=" in value:
        value = parse_env_args(value.split(","))
    if isinstance(value, Mapping):
        return {str(key): checks.count(f"{name} of {key}", cap) for key, cap in value.items()}
    return checks.count(name, value)


Cap = Annotated[int | dict[str, int], _checked_cap]
"""One cap for all sets, or one for each, by its key in the observation."""


class PaddedSet(Box):
    """Up to `cap` items, one in each row: a 1, and then the item's features. Rows of padding are all 0.

    An item is flattened as by `gymnasium.spaces.flatten`, which makes discrete values one-hot.
    """

    n_leading = 1
    """The number of columns before the features."""
    setting = "max_items"

    def __init__(self, cap: int, item: Space[Any] | None, is_stacked: bool = True) -> None:
        self.cap, self.item, self.is_stacked = cap, item, is_stacked
        n_features = 0 if item is None else flatdim(item)
        super().__init__(-np.inf, np.inf, (cap, self.n_leading + n_features), np.float32)

    def with_cap(self, cap: int) -> Self:
        return type(self)(cap, self.item, self.is_stacked)

    def sample(self, mask: None = None, probability: None = None) -> Array:
        rows = super().sample()
        rows[:, 0] = 1
        rows[self.np_random.integers(1, self.cap + 1) :] = 0
        return rows


class PaddedEdges(PaddedSet):
    """A graph's edges. Each row has a 1, the numbers of the two nodes, and then the edge's features."""

    n_leading = 3
    setting = "max_edges"


class PaddedGraph(Dict):
    def __init__(self, nodes: PaddedSet, edges: PaddedEdges) -> None:
        if nodes.cap > _MAX_NODES:
            raise UsageError(f"A graph may have at most {_MAX_NODES:,} nodes, not {nodes.cap:,}.")
        super().__init__([("nodes", nodes), ("edges", edges)])
        self.nodes, self.edges = nodes, edges

    def sample(self, mask: object = None, probability: object = None) -> dict[str, Any]:
        nodes, edges = self.nodes.sample(), self.edges.sample()
        edges[:, 1:3] = self.np_random.integers(nodes[:, 0].sum(), size=(len(edges), 2)) * edges[:, :1]
        return {"nodes": nodes, "edges": edges}


def padded(space: Any, max_items: Cap | None, max_edges: Cap | None) -> Any:
    """Returns `space` with each `Sequence` and `Graph` in it replaced by its padded form."""
    caps, names = {"max_items": max_items, "max_edges": max_edges}, defaultdict(list)

    def cap_of(setting: str, name: str, what: str) -> int:
        names[setting].append(name := name or "observation")
        cap = caps[setting]
        if (cap := cap.get(name) if isinstance(cap, dict) else cap) is None:
            example = f"{name}=N" if caps[setting] else "N"
            flag = f"--{setting.replace('_', '-')} {example}"
            raise UsageError(f"Say how many {what} {name!r} may have, with {setting} ({flag}).")
        return cap

    def convert(part: Any, name: str) -> Any:
        if isinstance(part, Sequence):
            cap = cap_of("max_items", name, "items the Sequence")
            return PaddedSet(cap, _checked_item(part.feature_space, name), part.stack)
        if isinstance(part, Graph):
            nodes, edges = (_checked_item(item, name) for item in (part.node_space, part.edge_space))
            return PaddedGraph(
                PaddedSet(cap_of("max_items", name, "nodes the Graph"), nodes),
                PaddedEdges(cap_of("max_edges", name, "edges the Graph"), edges),
            )
        if not isinstance(part, Dict | Tuple) or part.is_np_flattenable:
            return part
        parts = [(key, convert(each, child)) for key, child, each in _children(part, name)]
        return Dict(parts) if isinstance(part, Dict) else Tuple(each for _, each in parts)

    result = convert(space, "")
    for setting, cap in caps.items():
        checks.known(f"key of {setting}", cap if isinstance(cap, dict) else (), names[setting])
    return result


def caps_in(space: Space[Any]) -> tuple[Cap | None, Cap | None]:
    """Returns the `max_items` and `max_edges` that `space` was padded with."""
    items: dict[str, int] = {}
    edges: dict[str, int] = {}

    def visit(part: Space[Any], name: str) -> None:
        if isinstance(part, PaddedGraph):
            items[name], edges[name] = part.nodes.cap, part.edges.cap
        elif isinstance(part, PaddedSet):
            items[name] = part.cap
        elif isinstance(part, Dict | Tuple):
            for _, child, each in _children(part, name):
                visit(each, child)

    def as_setting(caps: dict[str, int]) -> Cap | None:
        return caps if len(set(caps.values())) > 1 else next(iter(caps.values()), None)

    visit(space, "")
    return as_setting(items), as_setting(edges)


def _children(space: Dict | Tuple[Any], name: str) -> list[tuple[Any, str, Space[Any]]]:
    """Returns each part's key, dotted name and space."""
    parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    return [(key, f"{name}.{key}" if name else str(key), part) for key, part in parts]


def _checked_item(item: Space[Any] | None, name: str) -> Space[Any] | None:
    if item is not None and not item.is_np_flattenable:
        raise UsageError(f"The items of {name or 'the observation'} must have a fixed size, unlike {item}.")
    return item
