"""Cutting an ONNX graph into stages, which onnxruntime and the kernel run in turn."""

from collections import defaultdict
from typing import Any

from onnxscript import ir

from rlkit.capture.products import Product, find_products, has_fixed_shape
from rlkit.capture.step import host_lanes

# With fewer multiplications for each of the kernel's stages, the cuts cost more than it saves.
_LEAST_FOR_A_STAGE = 2**19
_AT_HAND = -1


def cut(graph: Any) -> tuple[list[Any], list[Any]]:
    """The stages, each a graph or a list of products, and the values that they leave for each other."""
    products = find_products(graph) if host_lanes() else {}
    has_branches = any(
        each.type == ir.AttributeType.GRAPH for node in graph for each in node.attributes.values()
    )
    if not products or has_branches:
        return [graph], []
    levels = _levels(graph, products)
    # Backwards, so that what nothing needs any more is dropped.
    needed, shared = set(graph.outputs), dict.fromkeys(graph.outputs)
    reads: dict[int, dict[Any, None]] = defaultdict(dict)
    kept: dict[int, list[Product]] = defaultdict(list)
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            continue
        level, product = levels[node.outputs[0]], products.get(node.outputs[0])
        if product:
            kept[level].insert(0, product)
        for value in product.operands if product else filter(None, node.inputs):
            needed.add(value)
            if levels[value] != level and (product or not _is_constant(value)):
                reads[level][value] = shared[value] = None
    stages: list[Any] = []
    for level in sorted({levels[value] for value in shared} - {_AT_HAND}):
        writes = [value for value in shared if levels[value] == level]
        stages.append(kept.get(level) or ir.convenience.extract(graph, list(reads[level]), writes))
    size = sum(product.size for stage in kept.values() for product in stage)
    if not all(map(has_fixed_shape, shared)) or size < _LEAST_FOR_A_STAGE * max(1, len(kept)):
        return [graph], []
    return stages, list(shared)


def _levels(graph: Any, products: dict[Any, Product]) -> dict[Any, int]:
    """The earliest stage for each value. Even ones are onnxruntime's.

    In the kernel's stages each row of the minibatch depends on itself alone, so rows can be split at will.
    """
    levels: dict[Any, int] = defaultdict(lambda: _AT_HAND, dict.fromkeys(graph.outputs, 0))
    for node in graph:
        if not (product := products.get(node.outputs[0])):
            level = max([0, *(levels[value] for value in node.inputs)])
            levels.update(dict.fromkeys(node.outputs, level + level % 2))
            continue
        level = 1
        for value in product.operands:
            before = products.get(value)
            is_whole = value is product.bias or (value is product.b and not product.sums_rows)
            must_wait = before is not None and (is_whole or before.sums_rows or before.rows != product.rows)
            level = max(level, levels[value] + must_wait)
        levels[product.c] = level | 1
    return levels


def _is_constant(value: Any) -> bool:
    """Each of onnxruntime's stages has its own copy of these."""
    return ir.convenience.get_const_tensor(value) is not None
