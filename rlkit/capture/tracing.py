"""From a Python function to a graph of torch's basic operations.

Dynamo reads the function, and its guards notice when any Python state that it read has changed. `make_fx`
then adds the backward pass.
"""

import logging
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from rlkit import private_apis
from rlkit.buffers.tree import map_nested
from rlkit.capture.cuda_engine import CudaEngine
from rlkit.capture.decompositions import DECOMPOSITIONS
from rlkit.capture.loop import Loop, LoopShape
from rlkit.system.resources import without_collecting

# torch's tracers patch global state. Two threads tracing at once would fail, and leave it patched.
_TRACING = threading.RLock()


class Engine(Protocol):
    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A function that runs the graph on the present values of `inputs`, and fills `outputs`."""


class _Request(NamedTuple):
    parameters: Sequence[Tensor] | None
    threads: int
    loop: LoopShape | None = None
    leading: Sequence[Tensor] = ()
    """The tensors that are to be the program's first inputs, whether it reads them or not."""


class Tracer:
    def __init__(self) -> None:
        # Dynamo keeps its graphs on a function's code, so each tracer has a copy of its own.
        own = types.FunctionType(_call.__code__.replace(), globals())
        self._traced = torch.compile(own, backend=self._backend, fullgraph=True, dynamic=False)
        self._cached = private_apis.with_cached_graphs_only(own)
        self._has_graphs = False

    def bind(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        parameters: Sequence[Tensor] | None,
        threads: int,
    ) -> tuple[Callable[[], None], Any, bool]:
        """A function that runs the graph, the results that it fills, and whether the graph is new."""
        if any(map(private_apis.has_gradient_hooks, parameters or ())):
            raise NotImplementedError("a weight has a hook on its gradient")
        results, program, inputs, is_new = self._trace(function, args, _Request(parameters, threads))
        gradients: Any = [each.grad for each in parameters or ()]
        return (
            program.bind(inputs, program.outputs, gradients),
            results if parameters is None else results[1],
            is_new,
        )

    def bind_loop(
        self, function: Callable[..., Any], fixed: tuple[Any, ...], loop: Loop, threads: int, snapshot: bool
    ) -> tuple[Callable[[], None], list[Tensor], bool]:
        """As `bind`. The run fills the loop's outputs, and the results with its last carry.

        With `snapshot` it reads copies of all other tensors, which may then change while it runs.
        """
        shape = LoopShape(len(loop.carry), len(loop.inputs), len(loop.inputs[0]))
        rows = [each[0].detach() for each in loop.inputs]
        request = _Request(None, threads, shape, [*loop.carry, *rows])
        results, program, inputs, is_new = self._trace(_step, (function, fixed, loop.carry, rows), request)
        if list(map(id, results)) != list(map(id, program.outputs)):
            raise NotImplementedError("the tracer put its results in another order")
        last = program.outputs[: shape.carried]
        others = inputs[len(request.leading) :]
        whole = [*loop.carry, *loop.inputs, *(program.copies_of(others) if snapshot else others)]
        return program.bind(whole, [*last, *loop.outputs], ()), last, is_new

    def _trace(
        self, function: Callable[..., Any], args: tuple[Any, ...], request: _Request
    ) -> tuple[Any, "_Program", Sequence[Tensor], bool]:
        """The results, their program, its inputs, and whether it is new."""
        if private_apis.has_global_hooks():
            raise NotImplementedError("there is a hook on all modules")
        self._request, has_loss = request, request.parameters is not None
        self._answer: tuple[_Program, Sequence[Tensor], bool] | None = None
        with _TRACING, torch.set_grad_enabled(has_loss):
            results = self._cached(function, args, has_loss) if self._has_graphs else None
            if self._answer is None:
                with _quietly(), private_apis.strict_tracing():
                    results = self._traced(function, args, has_loss)
        if self._answer is None:
            raise NotImplementedError("torch.compile is turned off, or found nothing to trace")
        self._has_graphs = True
        return results, *self._answer

    def _backend(self, graph: GraphModule, _: Any) -> Callable[..., Any]:
        programs: dict[tuple[Any, ...], _Program] = {}

        def find_instead_of_running(*given: Tensor) -> list[Tensor]:
            parameters, threads, loop, leading = self._request
            first = set(map(id, leading))
            inputs = [*leading, *(each for each in given if id(each) not in first)] if leading else given
            places = {id(tensor): place for place, tensor in enumerate(inputs)}
            learning = tuple(places.get(id(parameter)) for parameter in parameters or ())
            # A tied weight comes in at several places, and is read from the last.
            sources = tuple(
                places[id(each)] if leading or each.requires_grad else i for i, each in enumerate(given)
            )
            if is_new := (key := (learning, sources, threads, loop)) not in programs:
                with _quietly():
                    programs[key] = _Program(graph, inputs, sources, learning, threads, loop)
            self._answer = programs[key], inputs, is_new
            return programs[key].outputs

        return find_instead_of_running


def _step(function: Callable[..., Any], fixed: tuple[Any, ...], carry: Any, rows: Any) -> list[Tensor]:
    after, outputs = function(*fixed, list(carry), list(rows))
    # EnvPool, or the tracer would give a tensor that comes twice, or that came in, no output of its own.
    return [each.clone() for each in (*after, *outputs)]


def _call(function: Callable[..., Any], args: tuple[Any, ...], has_loss: bool) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no graph fitted, and the caller will ask for a new one
    if not has_loss:
        return function(*args)
    loss, rest = function(*args)
    return loss, map_nested(Tensor.detach, rest)


class _Program:
    """A graph, with the gradient of its loss at the inputs in the places `learning`, on an engine.

    `sources` are the places of the graph's own inputs among `inputs`.
    """

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Tensor],
        sources: Sequence[int],
        learning: Sequence[int | None],
        threads: int,
        loop: LoopShape | None,
    ) -> None:
        self._learning, places = learning, [place for place in learning if place is not None]

        def with_gradient(*tensors: Tensor) -> list[Tensor]:
            versions = [private_apis.write_count(tensor) for tensor in tensors]
            outputs = list(graph(*(tensors[place] for place in sources)))
            if versions != [private_apis.write_count(tensor) for tensor in tensors]:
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
            operation = private_apis.operation_of(node)
            if operation and operation.changes_an_argument and _memory_of(node) in given:
                raise NotImplementedError("it changes a tensor in place, through its .data")
            if operation and operation.may_draw and _draws(node, operation.argument_names):
                raise NotImplementedError("it draws random numbers, as dropout does")
        last: Any = basic.graph.output_node()
        results = [node.meta["val"] for node in last.args[0]]
        own = results[: len(results) - len(places)]
        self.outputs = [torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in own]
        self._addresses: list[int] = []
        self._copies: list[Tensor] = []
        plain = [tensor.detach() for tensor in inputs]
        if is_cpu:
            from rlkit.capture.onnx_engine import OnnxEngine  # whose libraries a GPU does without

            self._engine: Engine = OnnxEngine(basic, plain, threads, loop)
        else:
            self._engine = CudaEngine(basic, loop)

    def bind(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Callable[[], None]:
        addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs, *gradients)]
        if addresses != self._addresses:
            self._run, self._addresses = self._bound(inputs, outputs, gradients), addresses
        return self._run

    @torch.no_grad()
    def copies_of(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if tensors:
            self._copies = self._copies or [torch.empty_like(each) for each in tensors]
            private_apis.copy_all(self._copies, list(tensors))
        return self._copies

    def _bound(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Callable[[], None]:
        self._addresses = []  # in case it fails halfway
        pairs = list(zip(gradients, self._learning, strict=True))
        run = self._engine.bind(inputs, [*outputs, *(grad for grad, place in pairs if place is not None)])
        if not (unused := [grad for grad, place in pairs if place is None]):
            return run

        def run_and_clear() -> None:
            run()
            private_apis.zero_all(unused)

        return run_and_clear


def _memory_of(node: torch.fx.Node) -> int | None:
    value = node.meta.get("val")
    return private_apis.storage_id(value) if isinstance(value, Tensor) else None


def _draws(node: torch.fx.Node, names: Sequence[str]) -> bool:
    """Attention is marked as random for its dropout, which is mostly off."""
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
