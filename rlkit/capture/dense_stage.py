"""Plans a stage of matrix products for the kernel, as tasks of a few hundred rows each."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from rlkit.capture.products import Product
from rlkit.capture.step import Kind, Step, host_lanes
from rlkit.errors import describe

# The maximum rows per task, so that a task's activations stay in its core's cache.
_MAX_ROWS = 256
_FLOATS_PER_CACHE_LINE = 16
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


@functools.cache
def kernel_obstacle() -> str | None:
    """Returns the reason why this system cannot run the kernel, or None. Calling this loads LLVM."""
    try:
        from rlkit.capture.kernel import kernel

        kernel(host_lanes())
    except (ImportError, OSError) as error:
        return describe(error)
    return None


class DenseStage:
    """Runs a group of products on the kernel.

    Results do not depend on the number of threads: sizes alone define the tasks, and sums have a fixed order.

    Args:
        shared: the names of the values that pass between stages. The rest are in per-thread scratch space.
        splits: whether there is enough work to share among threads.
    """

    def __init__(
        self, products: Sequence[Product], shared: Collection[str], threads: int, splits: bool
    ) -> None:
        self._chains, self._splits, self._threads = _chains(products), splits, threads if splits else 1
        values = (value for each in products for value in (*each.operands, each.c))
        self._names = {value.name for value in values if value.name in shared}
        self._fills = {each: _ONE * each.fill for each in products if each.kind == Kind.MASK}
        self._addresses: dict[str, int] | None = None

    def bind(self, memory: Mapping[str, Tensor]) -> Callable[[], None]:
        addresses = {name: memory[name].data_ptr() for name in self._names}
        if addresses != self._addresses:
            # Planning frees the memory that the old steps use. Drop them first, in case it is interrupted.
            self._calls: list[Callable[[], None]] = []
            self._addresses = None
            self._tensors = {name: memory[name].detach() for name in self._names}
            self._calls, self._addresses = self._plan(), addresses
        return self._run

    def _run(self) -> None:
        if self._addresses is None:
            raise RuntimeError("Preparing this graph was interrupted. Prepare it again.")
        for call in self._calls:
            call()

    def _plan(self) -> list[Callable[[], None]]:
        from rlkit.capture.thread_pool import thread_pool  # this import loads LLVM

        scratch_size = max(sum(map(_scratch_size, chain)) for chain in self._chains)
        self._scratch = _ONE.new_empty(self._threads, scratch_size)
        self._parts: dict[Product, Tensor] = {}
        tasks, sums = [], []
        for chain in self._chains:
            rows = chain[0].rows
            count = max(math.ceil(rows / _MAX_ROWS), 1 + self._splits)
            bounds = [*range(0, rows, 8 * math.ceil(rows / count / 8)), rows]
            if len(bounds) > 2:
                sums += [[self._sum(each, len(bounds) - 1)] for each in chain if each.sums_rows]
            spans = enumerate(itertools.pairwise(bounds))
            tasks += [(start / rows, list(self._steps(chain, i, start, stop))) for i, (start, stop) in spans]
        in_order = [steps for _, steps in sorted(tasks, key=lambda task: task[0])]
        pool = thread_pool(self._threads, host_lanes())
        return [pool.prepare(each, self._scratch) for each in (in_order, sums) if each]

    def _sum(self, product: Product, count: int) -> Step[int]:
        """Allocates a partial sum per task. Returns the step that adds them up, as a product with ones."""
        size = product.m * product.n
        parts = self._parts[product] = _ONE.new_empty(count, _padded(size))
        return _multiplying(_ONE.expand(1, count), parts[:, :size], self._tensors[product.c.name].view(1, -1))

    def _steps(self, chain: Sequence[Product], task: int, start: int, stop: int) -> Iterator[Step[int]]:
        free, in_scratch = self._scratch[0], dict[ir.Value, Tensor]()

        def scratch(height: int, width: int) -> Tensor:
            nonlocal free
            block, free = free.tensor_split([height * _padded(width)])
            return block.view(height, -1)[:, :width]

        def whole(value: Any, width: int) -> Tensor:
            return self._tensors[value.name].view(-1, width)

        def rows(value: Any, width: int) -> Tensor:
            if value.name in self._tensors:
                return whole(value, width)[start:stop]
            if value not in in_scratch:
                in_scratch[value] = scratch(stop - start, width)
            return in_scratch[value]

        for each in chain:
            m, k, n = each.m, each.k, each.n
            if each.kind == Kind.MASK:
                yield _masking(rows(each.a, n), rows(each.y, n), self._fills[each], rows(each.c, n))
                continue
            if not each.sums_rows:
                b = scratch(k, n) if each.transposes_b else whole(each.b, n)
                if each.transposes_b:
                    yield _transposing(whole(each.b, k), b)
                bias = each.bias and whole(each.bias, n).expand(stop - start, n)
                y = each.y and rows(each.y, n)
                yield _multiplying(rows(each.a, k), b, rows(each.c, n), each.kind, bias, y)
                continue
            a, b = rows(each.a, m), rows(each.b, n)
            c = self._parts[each][task, : m * n].view(m, n) if each in self._parts else whole(each.c, n)
            if n < min(m, _FLOATS_PER_CACHE_LINE):  # too narrow for a vector, so compute the transpose
                yield _multiplying(b.T, a, transposed := scratch(n, m))
                yield _transposing(transposed, c)
            else:
                yield _multiplying(a.T, b, c)


def _chains(products: Sequence[Product]) -> list[list[Product]]:
    """Splits the products into groups that are independent of each other, such as those of two networks."""
    chains: list[list[Product]] = []
    for product in products:
        needed = [chain for chain in chains if any(each.c in product.operands for each in chain)]
        chains = [chain for chain in chains if chain not in needed]
        chains.append([*itertools.chain(*needed), product])
    return chains


def _scratch_size(product: Product) -> int:
    if product.sums_rows:
        return product.n * _padded(product.m)
    return (product.k + _MAX_ROWS) * _padded(product.n)


def _padded(floats: int) -> int:
    """Rounds up to an odd number of cache lines, so that a matrix's rows fall into different cache sets."""
    return (math.ceil(floats / _FLOATS_PER_CACHE_LINE) | 1) * _FLOATS_PER_CACHE_LINE


def _multiplying(
    a: Tensor, b: Tensor, c: Tensor, kind: Kind = Kind.PLAIN, *bias_and_y: Tensor | None
) -> Step[int]:
    (m, k), n = a.shape, b.shape[1]
    _require(a, m, k, any_strides=True)
    _require(b, k, n)
    for each in (c, *bias_and_y):
        _require(each, m, n)
    others = (number for each in (c, b, *bias_and_y) for number in _place(each))
    return Step(kind, m, k, n, *_place(a), 4 * a.stride(1), *others)


def _transposing(a: Tensor, c: Tensor) -> Step[int]:
    _require(a, *c.T.shape)
    _require(c, *a.T.shape)
    return Step(Kind.TRANSPOSE, *a.shape, 0, *_place(a), 4, *_place(c))  # type: ignore[call-arg]


def _masking(a: Tensor, mask: Tensor, fill: Tensor, c: Tensor) -> Step[int]:
    _require(a, *c.shape)
    _require(c, *a.shape)
    _require(mask, *a.shape, dtype=torch.bool)
    return Step(Kind.MASK, *a.shape, 0, *_place(a), 4, *_place(c), 0, 0, fill.data_ptr(), 0, *_place(mask))  # type: ignore[call-arg]


def _require(
    matrix: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32, any_strides: bool = False
) -> None:
    """The kernel checks nothing, so a planning mistake must be caught here, before it corrupts memory."""
    if matrix is None:
        return
    has_dense_rows = any_strides or matrix.stride(1) == 1 or shape[1] == 1
    if matrix.shape != shape or matrix.dtype != dtype or not has_dense_rows:
        raise NotImplementedError(
            f"the kernel needs {dtype} {shape} with contiguous rows, not {matrix.dtype} {tuple(matrix.shape)}"
        )


def _place(matrix: Tensor | None) -> tuple[int, int]:
    """Returns the matrix's address and its row stride in bytes."""
    return (0, 0) if matrix is None else (matrix.data_ptr(), matrix.itemsize * matrix.stride(0))
