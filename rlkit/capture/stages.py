"""Cuts an ONNX graph into stages, which onnxruntime and the kernel run in turn."""

from collections import defaultdict
from typing import Any

from onnxscript import ir

from rlkit.capture.products import Product, find_products
from rlkit.capture.rewrites import constant, has_fixed_shape
from rlkit.capture.step import host_lanes

# If the kernel's stages average fewer multiplications, switching stages costs more than the kernel saves.
_MIN_STAGE_SIZE = 2**19
# The level of inputs and weights, which no stage has to compute.
_INPUT_LEVEL = -1


def cut(graph: ir.Graph) -> tuple[list[ir.Graph | list[Product]], list[Any]]:
    """Returns the stages in order, each a graph or a list of products, and the values that they share."""
    products = find_products(graph) if host_lanes() else {}
    has_branches = any(
        each.type == ir.AttributeType.GRAPH for node in graph for each in node.attributes.values()
    )
    if not products or has_branches:
        return [graph], []
    levels = _levels(graph, products)
    # This backward pass drops unused nodes, and moves each onnxruntime node to the latest possible stage.
    readers: dict[ir.Value, set[int]] = defaultdict(set, {value: {levels[value]} for value in graph.outputs})
    kernel_stages: dict[int, list[Product]] = defaultdict(list)
    for node in reversed(graph):
        if not (reader_levels := [level for value in node.outputs for level in readers.get(value, ())]):
            continue
        if product := products.get(node.outputs[0]):
            kernel_stages[level := levels[product.c]].insert(0, product)
        else:
            levels.update(dict.fromkeys(node.outputs, level := min(reader_levels) // 2 * 2))
        for value in product.operands if product else filter(None, node.inputs):
            readers[value].add(level)
    shared = [value for value, at in readers.items() if value.is_graph_output() or at - {levels[value]}]
    # Each onnxruntime stage has its own copy of a constant, so constants are shared only with the kernel.
    shared = [
        x
        for x in shared
        if constant(x) is None or x.is_graph_output() or not readers[x].isdisjoint(kernel_stages)
    ]
    stages: list[ir.Graph | list[Product]] = []
    for level in sorted({levels[value] for value in shared} - {_INPUT_LEVEL}):
        reads = [x for x in shared if level in readers[x] and levels[x] != level and constant(x) is None]
        writes = [x for x in shared if levels[x] == level]
        stages.append(kernel_stages.get(level) or ir.convenience.extract(graph, reads, writes))
    size = sum(product.size for stage in kernel_stages.values() for product in stage)
    if not all(map(has_fixed_shape, shared)) or size < _MIN_STAGE_SIZE * max(1, len(kernel_stages)):
        return [graph], []
    return stages, shared


def _levels(graph: ir.Graph, products: dict[ir.Value, Product]) -> dict[ir.Value | None, int]:
    """Returns the earliest stage for each value. Even levels run on onnxruntime, and odd ones on the kernel.

    A kernel stage is split into tasks by rows, and a task sees only its own rows. A product that needs other
    rows of an earlier product must therefore wait for a later stage.
    """
    levels: dict[ir.Value | None, int] = defaultdict(lambda: _INPUT_LEVEL, dict.fromkeys(graph.outputs, 0))
    for node in graph:
        if not (product := products.get(node.outputs[0])):
            level = max([0, *(levels[value] for value in node.inputs)])
            levels.update(dict.fromkeys(node.outputs, level + level % 2))
            continue
        level = 1
        for value in product.operands:
            producer = products.get(value)
            is_whole = value is product.bias or (value is product.b and not product.sums_rows)
            must_wait = producer is not None and (
                is_whole or producer.sums_rows or producer.rows != product.rows
            )
            level = max(level, levels[value] + must_wait)
        levels[product.c] = level | 1
    return levels
