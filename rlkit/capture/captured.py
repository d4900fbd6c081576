"""One function, run eagerly or as a graph, with the same results either way."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.buffers import Array, require_memory
from rlkit.buffers.arrays import to_host
from rlkit.buffers.tree import map_nested, tensors_in
from rlkit.capture.loop import Loop
from rlkit.capture.staging import Staging, uploaded
from rlkit.errors import warn
from rlkit.system.resources import without_collecting

# Each new graph takes a second or so. A function that needs more than this in a row, or one more often than
# every so many preparations, is faster without.
_MAX_GRAPHS, _PREPARATIONS_PER_GRAPH = 6, 100
# For the libraries that trace and translate.
_TRACING_BYTES = 300 * 2**20
# Of an output's length. Sums in another order stay far below it.
_TOLERANCE = 1e-2
CHANGES_TOO_OFTEN = (
    "some Python value that it reads keeps changing. Keep that in a tensor, and change it in place"
)


class Captured:
    """The graphs of one function. A copy of this starts with none.

    Args:
        what: the function in words, for the notice that it cannot be captured.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.obstacle: str | None = None
        """Why it runs eagerly for good, if it does."""
        self.graphs = 0
        """How many have been built and checked."""
        self._allowance = float(_MAX_GRAPHS)
        self._preparations, self._binds_each_call = 0, False
        self._tracer: Any = None
        self._stagings: dict[tuple[Any, ...], Staging] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self.what,)

    def state_dict(self) -> dict[str, Any]:
        """What decides whether it gives up, so that a resumed run rounds as an unbroken one does."""
        return {"obstacle": self.obstacle, "allowance": self._allowance + bool(self.graphs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Any other obstacle is met again at once, unless the user has removed it.
        self.obstacle = state["obstacle"] if state["obstacle"] == CHANGES_TOO_OFTEN else None
        self._allowance = state["allowance"]

    def prepare(
        self,
        function: Callable[..., Any],
        *fixed: Any,
        device: torch.device,
        enabled: bool,
        parameters: Sequence[Tensor] | None = None,
        threads: int = 1,
        as_arrays: bool | None = None,
        quiet: bool = False,
    ) -> Callable[..., Any]:
        """From N rows of arrays or tensors, to `function(*fixed, *those as tensors)`. Prepare it each update.

        The graph follows the values in all tensors that `function` uses. Python's state counts as it is at
        the first call. Results last until the next call. By default they are arrays only on the CPU.

        With `parameters`, `function` gives a loss and anything else. The loss's gradient replaces the values
        in each parameter's `grad`, and only the rest is returned.
        """
        is_cpu = device.type == "cpu"
        export = _as_arrays if (is_cpu if as_arrays is None else as_arrays) else _detached

        def eager(*arrays: Array | Tensor) -> Any:
            return export(_run(function, (*fixed, *uploaded(arrays, device)), parameters))

        if not enabled or self.obstacle:
            return eager
        self._count_preparation()
        calls: dict[int, Callable[..., Any]] = {}
        seen: dict[int, Callable[[], None]] = {}

        def call(*arrays: Array | Tensor) -> Any:
            if (known := calls.get(len(arrays[0]))) is None:
                staging, graphs = self._staging_for(arrays, device), self.graphs
                try:
                    args, fill = (*fixed, *staging.tensors), partial(staging.fill, arrays)
                    run, results = self._bind(function, args, parameters, threads, fill)
                    known = _replaying(staging, run, results, export, is_cpu)
                    # Once a graph is new, look again at the next call: Python's state may change that often.
                    if seen.setdefault(len(arrays[0]), run) is not run:
                        if self.graphs > graphs or not is_cpu:
                            raise NotImplementedError(CHANGES_TOO_OFTEN)
                        self._binds_each_call = True  # only an address is new, as a numpy number's always is
                except Exception as error:
                    results = eager(*arrays)  # if the fault is the function's own, it is raised here, plainly
                    self._give_up(error, quiet)
                    calls[len(arrays[0])] = eager
                    return results
                if self.graphs == graphs and not self._binds_each_call:
                    calls[len(arrays[0])] = known
            return known(*arrays)

        return call

    def scan(
        self,
        function: Callable[..., Any],
        *fixed: Any,
        loop: Loop,
        threads: int = 1,
        on: Executor | None = None,
    ) -> Callable[[], None] | None:
        """Start `loop` over `partial(function, *fixed)` as one graph, and give a function that finishes it.

        If there can be no graph, it does nothing and gives None. A graph takes no Python between its rows, so
        it can run `on` another thread. It then works with copies of the weights as they are now.
        """
        if self.obstacle:
            return None
        self._count_preparation()

        def agrees(run: Callable[[], None], _: Any) -> bool:
            # Only over the first rows, since a difference in rounding may grow from row to row.
            expected = loop.first_rows(partial(function, *fixed), 2)
            run()
            return all(
                _agree(rows[: len(own)], own) for rows, own in zip(loop.outputs, expected, strict=True)
            )

        try:
            run, last = self._checked(
                lambda tracer: tracer.bind_loop(function, fixed, loop, threads, bool(on)), agrees
            )
        except Exception as error:
            loop.first_rows(partial(function, *fixed), 1)  # a fault of the function's own is raised here
            self._give_up(error, quiet=False)
            return None
        wait = on.submit(run).result if on else run

        def finish() -> None:
            wait()
            private_apis.copy_all(loop.carry, last)

        return finish

    def _count_preparation(self) -> None:
        self._allowance = min(_MAX_GRAPHS, self._allowance + 1 / _PREPARATIONS_PER_GRAPH)
        self._preparations += 1

    def _staging_for(self, arrays: Sequence[Array | Tensor], device: torch.device) -> Staging:
        key = (device, *[(array.shape, array.dtype) for array in arrays])
        if key not in self._stagings:
            self._stagings[key] = Staging(arrays, device)
        return self._stagings[key]

    def _bind(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        parameters: Any,
        threads: int,
        fill: Callable[[], None],
    ) -> tuple[Callable[[], None], Any]:
        def agrees(run: Callable[[], None], results: Any) -> bool:
            fill()
            expected = [each.clone() for each in _effects(_run(function, args, parameters), parameters)]
            run()
            found = _effects(results, parameters)
            sizes = [each.numel() for each in parameters or ()]
            return all(map(_agree, found, expected)) and (
                not sizes or _each_agrees(found[-1], expected[-1], sizes)
            )

        return self._checked(lambda tracer: tracer.bind(function, args, parameters, threads), agrees)

    def _checked(
        self, bind: Callable[[Any], tuple[Any, Any, bool]], agrees: Callable[[Any, Any], bool]
    ) -> tuple[Callable[[], None], Any]:
        """What `bind` gets from the tracer, once it is known to give torch's results."""
        if self._tracer is None:
            require_memory("capture", {"torch's tracer": _TRACING_BYTES}, lambda _: "")
            with without_collecting():
                from rlkit.capture.tracing import Tracer  # which takes a second

                self._tracer = Tracer()
        run, results, is_new = bind(self._tracer)
        if is_new and self._allowance < 1:
            raise NotImplementedError(CHANGES_TOO_OFTEN)
        # Again now and then, since the guards miss a few changes, such as a new method on a class.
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


def _run(function: Callable[..., Any], args: Sequence[Any], parameters: Sequence[Tensor] | None) -> Any:
    with torch.set_grad_enabled(parameters is not None):
        if parameters is None:
            return function(*args)
        loss, rest = function(*args)
    private_apis.zero_all([parameter.grad for parameter in parameters])  # type: ignore[misc]
    loss.backward(inputs=list(parameters))
    return rest


def _replaying(
    staging: Staging, run: Callable[[], None], results: Any, export: Callable[[Any], Any], is_cpu: bool
) -> Callable[..., Any]:
    # On the CPU what is exported are views, which the graph fills.
    fill, views = staging.fill, export(results) if is_cpu else None

    def replay(*arrays: Array | Tensor) -> Any:
        fill(arrays)
        run()
        return export(results) if views is None else views

    return replay


def _as_arrays(results: Any) -> Any:
    arrays = iter(to_host(tensors_in(results)))
    return map_nested(lambda _: next(arrays), results)


def _detached(results: Any) -> Any:
    return map_nested(Tensor.detach, results)


def _effects(results: Any, parameters: Sequence[Any] | None) -> list[Tensor]:
    gradient = [torch.cat([each.grad.flatten() for each in parameters])] if parameters else []
    return [each.detach() for each in (*tensors_in(results), *gradient)]


def _agree(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        # Rounding may settle a near tie the other way.
        return bool((found != expected).sum() <= expected.numel() // 100 + (expected.numel() >= 8))
    is_finite = expected.isfinite()
    difference = (found[is_finite] - expected[is_finite]).norm()
    is_close = difference <= _TOLERANCE * expected[is_finite].norm() + 1e-6
    return bool(is_close) and torch.equal(found.isfinite(), is_finite)


def _each_agrees(found: Tensor, expected: Tensor, sizes: list[int]) -> bool:
    """A small parameter's gradient could be wrong within the tolerance of the whole.

    The bound is wider, as one ReLU that rounds to the other side of 0 counts for more here.
    """
    pairs = zip((found - expected).split(sizes), expected.split(sizes), strict=True)
    errors, norms = torch.stack([torch.stack([error.norm(), own.norm()]) for error, own in pairs]).unbind(1)
    return not (errors > 5 * _TOLERANCE * norms + 1e-3 * norms.norm() + 1e-6).any()


def _reason(error: BaseException) -> str:
    """The first line of the first cause, and the user's line if the tracer names one."""
    lines = re.findall(r'File "(.*)", line (\d+)', str(error).partition("from user code:")[2])
    while error.__cause__:
        error = error.__cause__
    place = f" ({lines[-1][0]}, line {lines[-1][1]})" if lines else ""
    if "side effects" in str(error):
        return "it changes a Python object, as a counter does"
    if lacking := re.search(r"No ONNX function found for <\w+\(op='([\w.]+)'", str(error)):
        return f"onnxruntime lacks the operation {lacking[1]}"
    return (str(error).strip().partition("\n")[0][:200] or type(error).__name__) + place
