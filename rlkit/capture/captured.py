"""One function, run eagerly or as a graph, with the same results either way."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array, require_memory, to_device
from rlkit.capture.nests import map_nested, tensors_in
from rlkit.errors import warn
from rlkit.system.resources import without_collecting

# Each new graph takes a second or so. A function that needs more than this in a row, or one more often than
# every so many preparations, is faster without.
_MOST_GRAPHS, _PREPARATIONS_A_GRAPH = 6, 100
# For the libraries that trace and translate.
_TRACING_BYTES = 2**28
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
        self._allowance = float(_MOST_GRAPHS)
        self._preparations, self._binds_each_call = 0, False
        self._tracer: Any = None
        self._slots: dict[tuple[Any, ...], _Slots] = {}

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
        to_host: bool = False,
        quiet: bool = False,
    ) -> Callable[..., Any]:
        """From arrays with N rows, to `function(*fixed, *those as tensors)`. Prepare anew for each update.

        The graph follows the values in all tensors that `function` uses. Python's state counts as it is at
        the first call. Results are arrays on the CPU or with `to_host`, and last until the next call.

        With `parameters`, `function` gives a loss and anything else. The loss's gradient replaces the values
        in each parameter's `grad`, and only the rest is returned.
        """
        export = _as_array if to_host or device.type == "cpu" else Tensor.detach

        def eager(*arrays: Array) -> Any:
            tensors = [to_device(array, device) for array in arrays]
            return map_nested(export, _run(function, (*fixed, *tensors), parameters))

        if not enabled or self.obstacle:
            return eager
        self._allowance = min(_MOST_GRAPHS, self._allowance + 1 / _PREPARATIONS_A_GRAPH)
        calls: dict[int, Callable[..., Any]] = {}
        seen: dict[int, Callable[[], None]] = {}
        self._preparations += 1

        def call(*arrays: Array) -> Any:
            if (known := calls.get(len(arrays[0]))) is None:
                slots, graphs = self._slots_for(arrays, device), self.graphs
                try:
                    run, results = self._bind(function, (*fixed, *slots.tensors), parameters, threads)
                    known = slots.replaying(run, results, export)
                    # Once a graph is new, look again at the next call: Python's state may change that often.
                    if seen.setdefault(len(arrays[0]), run) is not run:
                        if self.graphs > graphs or device.type != "cpu":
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

    def _slots_for(self, arrays: Sequence[Array], device: torch.device) -> "_Slots":
        key = (device, *[(array.shape, array.dtype) for array in arrays])
        if key not in self._slots:
            self._slots[key] = _Slots(arrays, device)
        self._slots[key].fill(arrays)
        return self._slots[key]

    def _bind(
        self, function: Callable[..., Any], args: tuple[Any, ...], parameters: Any, threads: int
    ) -> tuple[Callable[[], None], Any]:
        if self._tracer is None:
            require_memory("capture", {"torch's tracer": _TRACING_BYTES}, lambda _: "")
            with without_collecting():
                from rlkit.capture.tracing import Tracer  # which takes a second

                self._tracer = Tracer()
        run, results, is_new = self._tracer.bind(function, args, parameters, threads)
        if is_new and self._allowance < 1:
            raise NotImplementedError(CHANGES_TOO_OFTEN)
        # Again now and then, since the guards miss a few changes, such as a new method on a class.
        if is_new or self._preparations % _PREPARATIONS_A_GRAPH == 0:
            expected = [each.clone() for each in _effects(_run(function, args, parameters), parameters)]
            run()
            if not all(map(_agree, _effects(results, parameters), expected)):
                if is_new:
                    raise ArithmeticError("its graph gave other results than torch does")
                self._tracer = None
                return self._bind(function, args, parameters, threads)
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
    torch._foreach_zero_([parameter.grad for parameter in parameters])  # type: ignore[misc]
    loss.backward(inputs=list(parameters))
    return rest


class _Slots:
    """Tensors that stay at their addresses, for a graph to read its arguments from."""

    def __init__(self, arrays: Sequence[Array], device: torch.device) -> None:
        self.tensors = [to_device(np.array(array, order="C"), device) for array in arrays]
        self._views = [tensor.numpy() for tensor in self.tensors] if device.type == "cpu" else None

    def fill(self, arrays: Sequence[Array]) -> None:
        if self._views is None:
            for tensor, array in zip(self.tensors, arrays, strict=True):
                tensor.copy_(to_device(array, torch.device("cpu")), non_blocking=True)
        else:
            for view, array in zip(self._views, arrays):  # noqa: B905
                view[...] = array

    def replaying(self, run: Callable[[], None], results: Any, export: Any) -> Callable[..., Any]:
        # On the CPU the results are views, which the graph fills.
        fill, views = self.fill, None if self._views is None else map_nested(export, results)

        def replay(*arrays: Array) -> Any:
            fill(arrays)
            run()
            return map_nested(export, results) if views is None else views

        return replay


def _as_array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)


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
