"""From a Python function to a graph of torch's basic operations. All use of torch's tracers is here.

Dynamo reads the function, and its guards notice when any Python state that it read has changed. `make_fx`
then adds the backward pass.
"""

import logging
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
import torch._dynamo
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from rlkit.capture.cuda_engine import CudaEngine
from rlkit.capture.decompositions import DECOMPOSITIONS
from rlkit.capture.nests import map_nested
from rlkit.capture.onnx_engine import OnnxEngine
from rlkit.system.resources import without_collecting

_STRICT = {
    "skip_nnmodule_hook_guards": False,
    # A graph could not repeat what the function does to Python's objects.
    "side_effect_replay_policy": "error",
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
    "allow_rnn": True,
    # Or onnxruntime would drop an assert on a tensor.
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
}


class Engine(Protocol):
    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A function that runs the graph on the present values of `inputs`, and fills `outputs`."""


class Tracer:
    def __init__(self) -> None:
        # Dynamo keeps its graphs on a function's code, so each tracer has a copy of its own.
        own = types.FunctionType(_call.__code__.replace(), globals())
        self._traced = torch.compile(own, backend=self._backend, fullgraph=True, dynamic=False)
        self._cached = torch._dynamo.run(own)
        self._has_graphs = False

    def bind(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        parameters: Sequence[Tensor] | None,
        threads: int,
    ) -> tuple[Callable[[], None], Any, bool]:
        """A function that runs the graph, the results that it fills, and whether the graph is new."""
        if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters or ()):
            raise NotImplementedError("a weight has a hook on its gradient")
        if torch.nn.modules.module._has_any_global_hook():
            raise NotImplementedError("there is a hook on all modules")
        self._request, self._answer = (parameters, threads), None
        with torch.set_grad_enabled(parameters is not None):
            results = self._cached(function, args, parameters is not None) if self._has_graphs else None
            if self._answer is None:
                with _quietly(), torch._dynamo.config.patch(_STRICT):
                    results = self._traced(function, args, parameters is not None)
        if self._answer is None:
            raise NotImplementedError("torch.compile is turned off, or found nothing to trace")
        self._has_graphs, (run, is_new) = True, self._answer
        return run, results if parameters is None else results[1], is_new

    def _backend(self, graph: GraphModule, _: Any) -> Callable[..., Any]:
        programs: dict[tuple[Any, ...], _Program] = {}

        def bind_instead_of_running(*inputs: Tensor) -> list[Tensor]:
            parameters, threads = self._request
            places = {id(tensor): place for place, tensor in enumerate(inputs)}
            learning = tuple(places.get(id(parameter)) for parameter in parameters or ())
            tied = tuple(places[id(tensor)] for tensor in inputs if tensor.requires_grad)
            if is_new := (key := (learning, tied, threads)) not in programs:
                with _quietly():
                    programs[key] = _Program(graph, inputs, learning, threads)
            self._answer = programs[key].bind(inputs, parameters or ()), is_new  # type: ignore[assignment]
            return programs[key].outputs

        return bind_instead_of_running


def _call(function: Callable[..., Any], args: tuple[Any, ...], has_loss: bool) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no graph fitted, and the caller will ask for a new one
    if not has_loss:
        return function(*args)
    loss, rest = function(*args)
    return loss, map_nested(Tensor.detach, rest)


class _Program:
    """A graph, with the gradient of its loss at the inputs in the places `learning`, on an engine."""

    def __init__(
        self, graph: GraphModule, inputs: Sequence[Tensor], learning: Sequence[int | None], threads: int
    ) -> None:
        self._learning, places = learning, [place for place in learning if place is not None]

        # A tied weight comes in at several places, and its gradient is asked for at the last.
        last_places = {id(tensor): place for place, tensor in enumerate(inputs)}
        shared = [last_places[id(each)] if each.requires_grad else i for i, each in enumerate(inputs)]

        def with_gradient(*tensors: Tensor) -> list[Tensor]:
            versions = [tensor._version for tensor in tensors]
            outputs = list(graph(*(tensors[place] for place in shared)))
            if versions != [tensor._version for tensor in tensors]:
                raise NotImplementedError("it changes a tensor in place, as batch norm does")
            if learning:
                (loss,) = (output for output in outputs if output.requires_grad)
                outputs += torch.autograd.grad(loss, [tensors[i] for i in places], materialize_grads=True)
            return [output.detach() for output in outputs]

        is_cpu = all(tensor.is_cpu for tensor in inputs)
        examples = [tensor.detach().requires_grad_(i in places) for i, tensor in enumerate(inputs)]
        basic = make_fx(with_gradient, DECOMPOSITIONS if is_cpu else {}, tracing_mode="fake")(*examples)
        given = {_memory_of(node) for node in basic.graph.find_nodes(op="placeholder")}
        for node in basic.graph.nodes:
            is_operation = isinstance(node.target, torch._ops.OpOverload)
            if is_operation and node.target._schema.is_mutable and _memory_of(node) in given:
                raise NotImplementedError("it changes a tensor in place, through its .data")
            if is_operation and torch.Tag.nondeterministic_seeded in node.target.tags and _draws(node):
                raise NotImplementedError("it draws random numbers, as dropout does")
        last: Any = basic.graph.output_node()
        results = [node.meta["val"] for node in last.args[0]]
        own = results[: len(results) - len(places)]
        self.outputs = [torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in own]
        self._addresses: list[int] = []
        plain = [tensor.detach() for tensor in inputs]
        self._engine: Engine = OnnxEngine(basic, plain, threads) if is_cpu else CudaEngine(basic)

    def bind(self, inputs: Sequence[Tensor], parameters: Sequence[Any]) -> Callable[[], None]:
        addresses = [tensor.data_ptr() for tensor in (*inputs, *(each.grad for each in parameters))]
        if addresses != self._addresses:
            self._run, self._addresses = self._bound(inputs, parameters), addresses
        return self._run

    def _bound(self, inputs: Sequence[Tensor], parameters: Sequence[Any]) -> Callable[[], None]:
        self._addresses = []  # in case it fails halfway
        pairs = list(zip(parameters, self._learning, strict=True))
        run = self._engine.bind(inputs, [*self.outputs, *(p.grad for p, place in pairs if place is not None)])
        if not (unused := [p.grad for p, place in pairs if place is None]):
            return run

        def run_and_clear() -> None:
            run()
            torch._foreach_zero_(unused)

        return run_and_clear


def _memory_of(node: torch.fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else None


def _draws(node: torch.fx.Node) -> bool:
    """Attention is marked as random for its dropout, which is mostly off."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return "dropout_p" not in names or bool(
        (dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p")
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The tracers' warnings are about torch's own insides. What matters comes as an error."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"), without_collecting():
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
