"""The fixed-size spaces that stand for gymnasium's `Sequence` and `Graph` in buffers and networks."""

from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Graph, Sequence, Tuple, flatdim

from rlkit.buffers import Array
from rlkit.errors import UsageError

# Node numbers are stored as float32, which holds whole numbers exactly up to here.
_MAX_NODES = 2**24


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


def padded(space: Any, max_items: int | None, max_edges: int | None, path: str = "observation") -> Any:
    """Returns `space` with each `Sequence` and `Graph` in it replaced by its padded form."""
    if isinstance(space, Sequence):
        if max_items is None:
            raise UsageError(
                f"The {path} is a Sequence. Say how many items it may have, with max_items (--max-items N)."
            )
        return PaddedSet(max_items, _checked_item(space.feature_space, path), space.stack)
    if isinstance(space, Graph):
        if max_items is None or max_edges is None:
            raise UsageError(
                f"The {path} is a Graph. Say how many nodes and edges it may have, with max_items and "
                "max_edges (--max-items N --max-edges M)."
            )
        nodes, edges = (_checked_item(item, path) for item in (space.node_space, space.edge_space))
        return PaddedGraph(PaddedSet(max_items, nodes), PaddedEdges(max_edges, edges))
    if isinstance(space, Dict) and not space.is_np_flattenable:
        items = space.spaces.items()
        return Dict([(key, padded(part, max_items, max_edges, f"{path}[{key!r}]")) for key, part in items])
    if isinstance(space, Tuple) and not space.is_np_flattenable:
        return Tuple(padded(part, max_items, max_edges, f"{path}[{i}]") for i, part in enumerate(space))
    return space


def _checked_item(item: Space[Any] | None, path: str) -> Space[Any] | None:
    if item is not None and not item.is_np_flattenable:
        raise UsageError(f"The items of the {path} must have a fixed size, unlike {item}.")
    return item
