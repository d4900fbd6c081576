"""Checks an env's sequences and graphs, and pads them to the forms in `padded_spaces`."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from rlkit.adapters import spaces
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.padded_spaces import PaddedGraph, PaddedSet
from rlkit.adapters.spaces import Space
from rlkit.buffers import Array
from rlkit.errors import UsageError

LeafReader = Callable[[Space, str, tuple[int, ...]], Callable[[Any], Any]]
"""Takes a space, its name and a batch shape. Returns a function that checks such a batch of values."""


def set_reader(
    space: PaddedSet, path: str, batch: tuple[int, ...], leaf_reader: LeafReader
) -> Callable[[Any], Array]:
    """Returns a function that pads one raw sequence. A `batch` of them must be padded already."""
    read_padded = leaf_reader(space, path, batch)

    def read(value: Any) -> Array:
        if getattr(value, "shape", None) == (*batch, *space.shape):
            return _checked_padding(read_padded(value), path)
        if batch:
            raise UsageError(f"{path} must be padded to the shape {(*batch, *space.shape)}")
        return _padded(space, value, count_items(space, value, path), path, leaf_reader)

    return read


def graph_reader(
    space: PaddedGraph, path: str, batch: tuple[int, ...], leaf_reader: LeafReader
) -> Callable[[Any], dict[str, Array]]:
    """Like `set_reader`, for a `GraphInstance`."""
    readers = {key: leaf_reader(part, f"{path}[{key!r}]", batch) for key, part in space.items()}

    def read(graph: Any) -> dict[str, Array]:
        if isinstance(graph, Mapping) and graph.keys() == readers.keys():
            parts = {key: _checked_padding(read_part(graph[key]), path) for key, read_part in readers.items()}
            _check_links(parts["edges"][..., 1:3], space.nodes.cap, path)
            return parts
        if batch or not hasattr(graph, "edge_links"):
            raise UsageError(f"{path} must be a GraphInstance, not {graph!r:.200}")
        n_nodes = count_items(space.nodes, graph.nodes, f"{path}.nodes")
        links = as_numbers(() if graph.edge_links is None else graph.edge_links, f"{path}.edge_links")
        if links.size and links.shape[1:] != (2,):
            raise UsageError(f"{path}.edge_links has shape {links.shape}, but needs shape (edges, 2)")
        if not links.size and graph.edges is not None and count_items(space.edges, graph.edges, path):
            raise UsageError(f"{path} has edges, but no edge_links")
        links = links.reshape(-1, 2)
        _check_links(links, n_nodes, path)
        nodes = _padded(space.nodes, graph.nodes, n_nodes, f"{path}.nodes", leaf_reader)
        edges = _padded(space.edges, graph.edges, len(links), f"{path}.edges", leaf_reader)
        edges[: len(links), 1:3] = links
        return {"nodes": nodes, "edges": edges}

    return read


def count_items(space: PaddedSet, value: Any, path: str) -> int:
    try:
        return len(_columns(space.item, value, True)[0] if space.is_stacked and space.item else value)
    except (LookupError, TypeError):
        raise UsageError(f"{path} must be a sequence of {space.item}, not {value!r:.200}") from None


def _padded(space: PaddedSet, value: Any, count: int, path: str, leaf_reader: LeafReader) -> Array:
    if count > space.cap:
        raise UsageError(
            f"{path} has {count} items, but is padded to {space.cap}. "
            f"Raise {space.setting} (--{space.setting.replace('_', '-')})"
        )
    rows, start = np.zeros(space.shape, np.float32), space.n_leading
    rows[:count, 0] = 1
    if not count or space.item is None:
        return rows
    try:
        columns = _columns(space.item, value, space.is_stacked)
    except (LookupError, TypeError):
        raise UsageError(f"Each item of {path} must be in {space.item}, unlike {value!r:.200}") from None
    for leaf, column in zip(spaces.leaf_spaces(space.item), columns, strict=True):
        features = _flattened(leaf, leaf_reader(leaf, path, (count,))(column).reshape(count, -1))
        rows[:count, start : start + features.shape[1]] = features
        start += features.shape[1]
    return rows


def _checked_padding(rows: Array, path: str) -> Array:
    """Items with one feature too many have the padded form's shape, but hardly its values."""
    if rows[rows[..., 0] != 1].any():
        raise UsageError(
            f"{path} has {rows.shape[-1]} values in each row, which is more than its space declares. In the "
            "padded form, which has that many, each row starts with a 1 or is all 0"
        )
    return rows


def _columns(item: Space, value: Any, is_stacked: bool) -> list[Any]:
    """Returns, for each leaf of an item's space, that leaf's values in all of the items."""
    if (parts := spaces.children(item)) is None:
        return [value]
    by_part = (
        _columns(part, value[key] if is_stacked else [each[key] for each in value], is_stacked)
        for key, part in parts
    )
    return list(itertools.chain(*by_part))


def _flattened(leaf: Space, values: Array) -> Array:
    if not (isinstance(leaf, Discrete | MultiDiscrete) and (choices := spaces.choices(leaf))):
        return values
    sizes, starts = map(np.ravel, choices)
    one_hot = np.zeros((len(values), sizes.sum()), bool)
    np.put_along_axis(one_hot, values - starts + sizes.cumsum() - sizes, True, 1)
    return one_hot


def _check_links(links: Array, n_nodes: int, path: str) -> None:
    if (is_wrong := (links < 0) | (links >= n_nodes) | (links % 1 != 0)).any():
        raise UsageError(f"{path} has an edge at node {links[is_wrong][0]}, but only {n_nodes} nodes")
