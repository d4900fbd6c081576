"""Runs a function eagerly or as a captured graph, with the same results either way."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.buffers import ArrayOrTensor, require_memory
from rlkit.buffers.arrays import to_host
from rlkit.buffers.tree import map_nested, tensors_in
from rlkit.capture.loop import Loop
from rlkit.capture.staging import Staging, uploaded
from rlkit.errors import warn
from rlkit.system.resources import without_collecting

if TYPE_CHECKING:
    from rlkit.capture.tracing import Tracer

Results = TypeVar("Results")

# Building a graph takes about a second. A function is faster run eagerly if it needs more than _MAX_GRAPHS
# in a row, or more than one per _PREPARATIONS_PER_GRAPH calls of `prepare` or `scan`.
_MAX_GRAPHS, _PREPARATIONS_PER_GRAPH = 6, 100
# The memory needed by the libraries that trace and export a graph.
_TRACING_BYTES = 300 * 2**20
# The allowed error, relative to an output's norm. Summing in another order causes far less.
_TOLERANCE = 1e-2
CHANGES_TOO_OFTEN = (
    "some Python value that it reads keeps changing. Keep that in a tensor, and change it in place"
)


class Captured:
    """Builds and caches the graphs of one function. A copy or a pickle of this object has no graphs.

    Args:
        what: describes the function, for the warning that it cannot be captured.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.obstacle: str | None = None
        """The reason why capture was given up and the function runs eagerly, or None."""
        self.graphs = 0
        """The number of graphs that have been built and checked."""
        self._allowance = float(_MAX_GRAPHS)
        self._preparations, self._binds_each_call = 0, False
        self._tracer: Tracer | None = None
        self._stagings: dict[tuple[object, ...], Staging] = {}

    def __reduce__(self) -> tuple[type["Captured"], tuple[str]]:
        return Captured, (self.what,)

    def state_dict(self) -> dict[str, object]:
        """The state that decides when capture is given up, so that a resumed run rounds identically."""
        return {"obstacle": self.obstacle, "allowance": self._allowance + bool(self.graphs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Other obstacles are not restored: they come up again at once, unless the user has fixed them.
        self.obstacle = state["obstacle"] if state["obstacle"] == CHANGES_TOO_OFTEN else None
        self._allowance = state["allowance"]

    def prepare(
        self,
        function: Callable[..., object],
        *fixed: object,
        device: torch.device,
        enabled: bool,
        parameters: Sequence[Tensor] | None = None,
        threads: int = 1,
        as_arrays: bool | None = None,
        quiet: bool = False,
    ) -> Callable[..., Any]:
        """Returns a callable that turns arrays [N, ...] into tensors and runs `function(*fixed, *tensors)`.

        Call `prepare` again for each update. The graph reads the current values of all tensors that
        `function` uses, but Python state is frozen at the first call. Results are valid until the next
        call. By default they are arrays on the CPU, and tensors on other devices.

        With `parameters`, `function` must return `(loss, rest)`. The loss's gradient overwrites each
        parameter's `grad`, and only `rest` is returned.
        """
        is_cpu = device.type == "cpu"
        export = _as_arrays if (is_cpu if as_arrays is None else as_arrays) else _detached

        def eager(*arrays: ArrayOrTensor) -> object:
            return export(_run(function, (*fixed, *uploaded(arrays, device)), parameters))

        if not enabled or self.obstacle:
            return eager
        self._count_preparation()
        calls: dict[int, Callable[..., object]] = {}
        first_runs: dict[int, Callable[[], None]] = {}

        def call(*arrays: ArrayOrTensor) -> object:
            if (replay := calls.get(len(arrays[0]))) is None:
                staging, graphs = self._staging_for(arrays, device), self.graphs
                try:
                    args, fill = (*fixed, *staging.tensors), partial(staging.fill, arrays)
                    run, results = self._bind(function, args, parameters, threads, fill)
                    replay = _replaying(staging, run, results, export, is_cpu)
                    # After a new graph, the next call binds again, in case Python state changes every call.
                    if first_runs.setdefault(len(arrays[0]), run) is not run:
                        if self.graphs > graphs or not is_cpu:
                            raise NotImplementedError(CHANGES_TOO_OFTEN)
                        self._binds_each_call = True  # only an address changed, as with a numpy scalar
                except Exception as error:
                    results = eager(*arrays)  # a bug in the function itself is raised here
                    self._give_up(error, quiet)
                    calls[len(arrays[0])] = eager
                    return results
                if self.graphs == graphs and not self._binds_each_call:
                    calls[len(arrays[0])] = replay
            return replay(*arrays)

        return call

    def scan(
        self,
        function: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]],
        *fixed: object,
        loop: Loop,
        threads: int = 1,
        on: Executor | None = None,
    ) -> Callable[[], None] | None:
        """Starts `loop` over `partial(function, *fixed)` as one graph. Returns a function that finishes it.

        If the loop cannot be captured, this does nothing and returns None. The graph runs no Python between
        rows, so it can run `on` another thread. In that case it uses a snapshot of the current weights.
        """
        if self.obstacle:
            return None
        self._count_preparation()

        def agrees(run: Callable[[], None], _: object) -> bool:
            # Only the first rows are compared, because rounding differences can grow from row to row.
            expected = loop.first_rows(partial(function, *fixed), 2)
            run()
            return all(
                _agree(output[: len(reference)], reference)
                for output, reference in zip(loop.outputs, expected, strict=True)
            )

        try:
            run, final_carry = self._checked(
                lambda tracer: tracer.bind_loop(function, fixed, loop, threads, bool(on)), agrees
            )
        except Exception as error:
            loop.first_rows(partial(function, *fixed), 1)  # a bug in the function itself is raised here
            self._give_up(error, quiet=False)
            return None
        wait = on.submit(run).result if on else run

        def finish() -> None:
            wait()
            private_apis.copy_all(loop.carry, final_carry)

        return finish

    def _count_preparation(self) -> None:
        self._allowance = min(_MAX_GRAPHS, self._allowance + 1 / _PREPARATIONS_PER_GRAPH)
        self._preparations += 1

    def _staging_for(self, arrays: Sequence[ArrayOrTensor], device: torch.device) -> Staging:
        key = (device, *[(array.shape, array.dtype) for array in arrays])
        if key not in self._stagings:
            self._stagings[key] = Staging(arrays, device)
        return self._stagings[key]

    def _bind(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        parameters: Sequence[Tensor] | None,
        threads: int,
        fill: Callable[[], None],
    ) -> tuple[Callable[[], None], object]:
        def agrees(run: Callable[[], None], results: object) -> bool:
            fill()
            expected = [each.clone() for each in _compared(_run(function, args, parameters), parameters)]
            run()
            actual = _compared(results, parameters)
            sizes = [each.numel() for each in parameters or ()]
            return all(map(_agree, actual, expected)) and (
                not sizes or _each_gradient_agrees(actual[-1], expected[-1], sizes)
            )

        return self._checked(lambda tracer: tracer.bind(function, args, parameters, threads), agrees)

    def _checked(
        self,
        bind: Callable[["Tracer"], tuple[Callable[[], None], Results, bool]],
        agrees: Callable[[Callable[[], None], Results], bool],
    ) -> tuple[Callable[[], None], Results]:
        """Calls `bind` with the tracer, and checks that a new graph agrees with eager torch."""
        if self._tracer is None:
            require_memory("capture", {"torch's tracer": _TRACING_BYTES}, lambda _: "")
            with without_collecting():
                from rlkit.capture.tracing import Tracer  # this import takes a second

                self._tracer = Tracer()
        run, results, is_new = bind(self._tracer)
        if is_new and self._allowance < 1:
            raise NotImplementedError(CHANGES_TOO_OFTEN)
        # Old graphs are rechecked at times, because Dynamo's guards miss changes such as a new method.
        if is_new or self._preparations % _PREPARATIONS_PER_GRAPH == 0:
            tracer, self._tracer = self._tracer, None  # so that an interrupt leaves no graph unchecked
            if not agrees(run, results):
                if is_new:
                    raise ArithmeticError("its graph gave other results than torch does")
                return self._checked(bind, agrees)
            self._tracer = tracer
            self._allowance, self.graphs = self._allowance - is_new, self.graphs + is_new
        return run, results

    def _give_up(self, error: Exception, quiet: bool) -> None:
        had_given_up, self.obstacle, self._tracer = self.obstacle, _reason(error), None
        if not (quiet or had_given_up):
            warn(f"{self.what} runs eagerly, which is as right but slower: {self.obstacle}")


def _run(function: Callable[..., Any], args: Sequence[object], parameters: Sequence[Tensor] | None) -> object:
    with torch.set_grad_enabled(parameters is not None):
        if parameters is None:
            return function(*args)
        loss, rest = function(*args)
    private_apis.zero_all([parameter.grad for parameter in parameters])  # type: ignore[misc]
    loss.backward(inputs=list(parameters))
    return rest


def _replaying(
    staging: Staging,
    run: Callable[[], None],
    results: object,
    export: Callable[[object], object],
    is_cpu: bool,
) -> Callable[..., object]:
    # On the CPU the exported results are views of the graph's outputs, so they are exported only once.
    fill, views = staging.fill, export(results) if is_cpu else None

    def replay(*arrays: ArrayOrTensor) -> object:
        fill(arrays)
        run()
        return export(results) if views is None else views

    return replay


def _as_arrays(results: object) -> object:
    arrays = iter(to_host(tensors_in(results)))
    return map_nested(lambda _: next(arrays), results)


def _detached(results: object) -> object:
    return map_nested(Tensor.detach, results)


def _compared(results: object, parameters: Sequence[Any] | None) -> list[Tensor]:
    """The tensors to check against torch: those in `results`, then one flat tensor of gradients."""
    gradient = [torch.cat([each.grad.flatten() for each in parameters])] if parameters else []
    return [each.detach() for each in (*tensors_in(results), *gradient)]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        # Rounding can break a near tie the other way, so about 1% of the values may differ.
        return bool((actual != expected).sum() <= expected.numel() // 100 + (expected.numel() >= 8))
    is_finite = expected.isfinite()
    difference = (actual[is_finite] - expected[is_finite]).norm()
    is_close = difference <= _TOLERANCE * expected[is_finite].norm() + 1e-6
    return bool(is_close) and torch.equal(actual.isfinite(), is_finite)


def _each_gradient_agrees(actual: Tensor, expected: Tensor, sizes: list[int]) -> bool:
    """Compares parameter by parameter, because an error in a small one could hide in the total norm.

    The tolerance is wider here, because one ReLU input that rounds to the other side of 0 has more effect.
    """
    splits = zip((actual - expected).split(sizes), expected.split(sizes), strict=True)
    errors, norms = torch.stack([torch.stack([diff.norm(), grad.norm()]) for diff, grad in splits]).unbind(1)
    return not (errors > 5 * _TOLERANCE * norms + 1e-3 * norms.norm() + 1e-6).any()


def _reason(error: BaseException) -> str:
    """The first line of the root cause's message, with the place in user code if the tracer names one."""
    lines = re.findall(r'File "(.*)", line (\d+)', str(error).partition("from user code:")[2])
    while error.__cause__:
        error = error.__cause__
    place = f" ({lines[-1][0]}, line {lines[-1][1]})" if lines else ""
    if "side effects" in str(error):
        return "it changes a Python object, as a counter does"
    if lacking := re.search(r"No ONNX function found for <\w+\(op='([\w.]+)'", str(error)):
        return f"onnxruntime lacks the operation {lacking[1]}"
    return (str(error).strip().partition("\n")[0][:200] or type(error).__name__) + place
