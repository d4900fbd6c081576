"""Cutting an ONNX graph into stages, which onnxruntime and the kernel run in turn."""

from collections import defaultdict
from typing import Any

from onnxscript import ir

from rlkit.capture.products import Product, find_products
from rlkit.capture.rewrites import constant, has_fixed_shape
from rlkit.capture.step import host_lanes

# In multiplications. If the kernel's stages average fewer, switching stages costs more than the kernel saves.
_MIN_FOR_A_STAGE = 2**19
# The level of inputs and weights, which no stage has to compute.
_GIVEN = -1


def cut(graph: Any) -> tuple[list[Any], list[Any]]:
    """The stages in order, each a graph or a list of products, and the values that pass between them."""
    products = find_products(graph) if host_lanes() else {}
    has_branches = any(
        each.type == ir.AttributeType.GRAPH for node in graph for each in node.attributes.values()
    )
    if not products or has_branches:
        return [graph], []
    levels = _levels(graph, products)
    # Going backwards drops unused nodes, and moves each of onnxruntime's to the latest stage that is in time.
    readers: dict[Any, set[int]] = defaultdict(set, {value: {levels[value]} for value in graph.outputs})
    kept: dict[int, list[Product]] = defaultdict(list)
    for node in reversed(graph):
        if not (wanted := [level for value in node.outputs for level in readers.get(value, ())]):
            continue
        if product := products.get(node.outputs[0]):
            kept[level := levels[product.c]].insert(0, product)
        else:
            levels.update(dict.fromkeys(node.outputs, level := min(wanted) // 2 * 2))
        for value in product.operands if product else filter(None, node.inputs):
            readers[value].add(level)
    shared = [value for value, at in readers.items() if value.is_graph_output() or at - {levels[value]}]
    # onnxruntime's stages each have their own copy of a constant.
    shared = [
        x for x in shared if constant(x) is None or x.is_graph_output() or not readers[x].isdisjoint(kept)
    ]
    stages: list[Any] = []
    for level in sorted({levels[value] for value in shared} - {_GIVEN}):
        reads = [x for x in shared if level in readers[x] and levels[x] != level and constant(x) is None]
        writes = [x for x in shared if levels[x] == level]
        stages.append(kept.get(level) or ir.convenience.extract(graph, reads, writes))
    size = sum(product.size for stage in kept.values() for product in stage)
    if not all(map(has_fixed_shape, shared)) or size < _MIN_FOR_A_STAGE * max(1, len(kept)):
        return [graph], []
    return stages, shared


def _levels(graph: Any, products: dict[Any, Product]) -> dict[Any, int]:
    """The earliest stage for each value. Even levels are onnxruntime's, and odd ones the kernel's.

    A kernel stage is split into tasks by rows. So a product that needs more than the same rows of an earlier
    product has to wait for a later stage.
    """
    levels: dict[Any, int] = defaultdict(lambda: _GIVEN, dict.fromkeys(graph.outputs, 0))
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
