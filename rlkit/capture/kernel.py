"""Machine code for dense layers: a matrix product with its activation, a transposition and a mask.

A task is a list of `Step`s, which hold all sizes and addresses, so the code is compiled only once. Threads
take tasks from a `TaskQueue`. Results do not depend on which thread runs which task.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from rlkit.capture.machine_code import Function, Value, Variable, compiled
from rlkit.capture.step import Kind, Step

# tanh(x) = x P(x^2) / Q(x^2), with a relative error of 2e-8 for |x| <= 9. Larger x need a clamp to 1.
_TANH_P = 1.34198249e-08, 2.06612646e-05, 0.0034989962, 0.133839804, 1.0
_TANH_Q = 7.80473057e-07, 0.000329103858, 0.0258902068, 0.467173019, 1.0
_TANH_IS_ONE = 10.0
# An idle worker polls the queue this many times, for about half a millisecond, before it sleeps.
_IDLE_POLLS = 1000


class TaskQueue(NamedTuple):
    """The addresses of the int64s that the threads share."""

    tasks: Value
    """Points to int64 [tasks, threads, 2]: the start and end of each thread's copy of each task's steps."""
    unclaimed: Value
    """A thread claims a task by decrementing this count. A negative result means that no task was left."""
    back: Value
    """The index of the last task that a worker took."""
    unfinished: Value
    float_mode: Value
    """The calling thread's mode. Workers copy it, because `torch.set_flush_denormal` affects one thread."""


class Kernel(NamedTuple):
    """The compiled entry points. `pause` is the address of a C function that yields the core."""

    run_tasks: Callable[..., None]
    """(queue, threads, pause, tasks, task count): fills the queue, and returns when all tasks are done."""
    worker_loop: Callable[..., None]
    """(queue, threads, pause, thread index): returns when the queue has been empty for a while."""


@functools.cache
def kernel(lanes: int) -> Kernel:
    module = ir.Module()
    run_task = Function(module, "run_task", 1, lanes)
    run_tasks = Function(module, "run_tasks", 5, lanes)
    worker_loop = Function(module, "worker_loop", 4, lanes)
    _run_task(run_task)
    _run_tasks(run_tasks, run_task)
    _worker_loop(worker_loop, run_task)
    for function in (run_task, run_tasks, worker_loop):
        function.finish()
    return Kernel(*compiled(run_tasks, worker_loop))


def _run_tasks(f: Function, run_task: Function) -> None:
    """The caller takes tasks from the front and workers from the back, so rows tend to stay in one cache."""
    address, threads, pause, tasks, count = f.arguments
    queue = _queue_at(address)
    f.write(queue.tasks, tasks)
    f.save_float_mode(queue.float_mode)
    for counter in (queue.back, queue.unfinished, queue.unclaimed):  # writing `unclaimed` starts the workers
        f.write(counter, count)
    task = Variable(f.integer(0))
    with f.repeat(lambda: f.count_down(queue.unclaimed) > -1):
        f.call(run_task, tasks + task.get() * threads * 16)
        f.count_down(queue.unfinished)
        task.set(task.get() + 1)
    with f.repeat(lambda: f.read(queue.unfinished) > 0):
        f.call(pause)


def _worker_loop(f: Function, run_task: Function) -> None:
    address, threads, pause, thread = f.arguments
    queue, polls = _queue_at(address), Variable(f.integer(0))
    with f.repeat(lambda: polls.get() < _IDLE_POLLS):
        with f.when(f.read(queue.unclaimed) > 0), f.repeat(lambda: f.count_down(queue.unclaimed) > -1):
            task = f.count_down(queue.back)
            f.load_float_mode(queue.float_mode)
            f.call(run_task, f.read(queue.tasks) + (task * threads + thread) * 16)
            f.count_down(queue.unfinished)
            polls.set(f.integer(0))
        f.call(pause)
        polls.set(polls.get() + 1)


def _queue_at(address: Value) -> TaskQueue:
    return TaskQueue(*(address + 8 * i for i in range(len(TaskQueue._fields))))


def _run_task(f: Function) -> None:
    (task,) = f.arguments
    with f.loop(f.read(task), f.read(task + 8), 8 * len(Step._fields)) as address:
        step = Step(*(f.read(address + 8 * i) for i in range(len(Step._fields))))
        with f.when(step.kind.equals(Kind.TRANSPOSE)):
            _transpose(f, step)
        with f.when(step.kind.equals(Kind.MASK)):
            _mask(f, step)
        with f.when(step.kind < Kind.TRANSPOSE):
            _multiply(f, step)


def _multiply(f: Function, step: Step[Value]) -> None:
    # A tile's sums stay in registers: they take 16 of the 32 in AVX-512, or 12 of the 16 in AVX2.
    height, width = (4, 4) if f.lanes == 16 else (6, 2)
    rows, columns = step.m / height * height, step.n / (width * f.lanes) * (width * f.lanes)
    with f.loop(0, columns, width * f.lanes) as column:
        with f.loop(0, rows, height) as row:
            _tile(f, step, [row + i for i in range(height)], column, width)
        with f.loop(rows, step.m) as row:
            _tile(f, step, [row], column, width)
    with f.loop(columns, step.n, f.lanes) as column, f.loop(0, step.m, 8) as row:
        # Rows past the end repeat the last row, so they stay in bounds and store the same values.
        repeating = [(row + i).at_most(step.m - 1) for i in range(8)]
        _tile(f, step, repeating, column, 1, f.first_lanes(step.n - column))


def _tile(
    f: Function,
    step: Step[Value],
    rows: Sequence[Value],
    column: Value,
    width: int,
    mask: Value | None = None,
) -> None:
    offsets = [(column + j * f.lanes) * 4 for j in range(width)]
    positions = list(itertools.product(rows, offsets))
    sums = [Variable(f.vector(0)) for _ in positions]
    with f.when(step.bias > 0):
        for total, (row, offset) in zip(sums, positions, strict=True):
            total.set(f.load(step.bias + row * step.bias_row + offset, mask))
    starts = [step.a + row * step.a_row for row in rows]
    with f.loop(0, step.k) as k:
        right = [f.load(step.b + k * step.b_row + offset, mask) for offset in offsets]
        for i, start in enumerate(starts):
            left = f.broadcast(start + k * step.a_column)
            for total, vector in zip(sums[i * width :], right, strict=False):
                total.set(f.multiply_add(left, vector, total.get()))
    for kind in (Kind.TANH, Kind.RELU, Kind.TANH_GRADIENT, Kind.RELU_GRADIENT):
        with f.when(step.kind.equals(kind)):
            for total, (row, offset) in zip(sums, positions, strict=True):
                total.set(_activated(f, kind, total.get(), step.y + row * step.y_row + offset, mask))
    for total, (row, offset) in zip(sums, positions, strict=True):
        f.store(step.c + row * step.c_row + offset, total.get(), mask)


def _activated(f: Function, kind: Kind, z: Value, y_address: Value, mask: Value | None) -> Value:
    if kind == Kind.RELU:
        return z.at_least(0)
    if kind == Kind.TANH:
        x = z.at_most(_TANH_IS_ONE).at_least(-_TANH_IS_ONE)
        p, q = (_polynomial(f, terms, x * x) for terms in (_TANH_P, _TANH_Q))
        return (x * p / q).at_most(1).at_least(-1)
    y = f.load(y_address, mask)
    return z * (f.vector(0).unless(y > 0, 1) if kind == Kind.RELU_GRADIENT else f.vector(1) - y * y)


def _polynomial(f: Function, terms: Sequence[float], x: Value) -> Value:
    return functools.reduce(lambda total, term: f.multiply_add(total, x, term), map(f.vector, terms))


def _mask(f: Function, step: Step[Value]) -> None:
    def choose(row: Value, column: Value, within: Value | None) -> None:
        is_kept = f.load_bools(step.y + row * step.y_row + column, within)
        kept = f.broadcast(step.bias).unless(is_kept, f.load(step.a + row * step.a_row + column * 4, within))
        f.store(step.c + row * step.c_row + column * 4, kept, within)

    columns = step.k / f.lanes * f.lanes
    with f.loop(0, step.m) as row:
        with f.loop(0, columns, f.lanes) as column:
            choose(row, column, None)
        choose(row, columns, f.first_lanes(step.k - columns))


def _transpose(f: Function, step: Step[Value]) -> None:
    """Transposes one lanes x lanes block at a time, by interleaving its two halves log2(lanes) times."""
    lanes, half = f.lanes, f.lanes // 2
    orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    with f.loop(0, step.m, lanes) as row, f.loop(0, step.k, lanes) as column:
        load_mask, store_mask = f.first_lanes(step.k - column), f.first_lanes(step.m - row)
        starts = (step.a + (row + i).at_most(step.m - 1) * step.a_row for i in range(lanes))
        block = [f.load(start + column * 4, load_mask) for start in starts]
        for _ in range(half.bit_length()):
            block = [f.shuffle(block[i], block[i + half], order) for i in range(half) for order in orders]
        for i in reversed(range(lanes)):  # so that the last real row overwrites those past the end
            f.store(step.c + (column + i).at_most(step.k - 1) * step.c_row + row * 4, block[i], store_mask)
