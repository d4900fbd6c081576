"""Traces a Python function into a graph of torch's basic (ATen) operations.

Dynamo traces the function, and its guards detect changes to any Python state that the function read.
`make_fx` then adds the backward pass.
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
        """Returns a function that runs the graph on the current values of `inputs`, and fills `outputs`."""


class _Request(NamedTuple):
    parameters: Sequence[Tensor] | None
    threads: int
    loop: LoopShape | None = None
    leading: Sequence[Tensor] = ()
    """Tensors that must be the program's first inputs, even if it does not read them."""


class Tracer:
    def __init__(self) -> None:
        # Dynamo caches graphs on a function's code object, so each tracer needs its own copy of `_call`.
        call = types.FunctionType(_call.__code__.replace(), globals())
        self._traced = torch.compile(call, backend=self._backend, fullgraph=True, dynamic=False)
        self._cached = private_apis.with_cached_graphs_only(call)
        self._has_graphs = False

    def bind(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        parameters: Sequence[Tensor] | None,
        threads: int,
    ) -> tuple[Callable[[], None], object, bool]:
        """Returns a function that runs the graph, the results that it fills, and whether the graph is new."""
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
        self,
        function: Callable[..., object],
        fixed: tuple[object, ...],
        loop: Loop,
        threads: int,
        snapshot: bool,
    ) -> tuple[Callable[[], None], list[Tensor], bool]:
        """Like `bind`, for a loop. A run fills `loop.outputs`, and the results are the final carry.

        With `snapshot`, the graph reads copies of all other tensors, so the originals may change meanwhile.
        """
        shape = LoopShape(len(loop.carry), len(loop.inputs), len(loop.inputs[0]))
        rows = [each[0].detach() for each in loop.inputs]
        request = _Request(None, threads, shape, [*loop.carry, *rows])
        results, program, inputs, is_new = self._trace(_step, (function, fixed, loop.carry, rows), request)
        if list(map(id, results)) != list(map(id, program.outputs)):
            raise NotImplementedError("the tracer put its results in another order")
        final_carry = program.outputs[: shape.carried]
        others = inputs[len(request.leading) :]
        all_inputs = [*loop.carry, *loop.inputs, *(program.copies_of(others) if snapshot else others)]
        return program.bind(all_inputs, [*final_carry, *loop.outputs], ()), final_carry, is_new

    def _trace(
        self, function: Callable[..., object], args: tuple[object, ...], request: _Request
    ) -> tuple[Any, "_Program", Sequence[Tensor], bool]:
        """Returns the results, the program that fills them, the program's inputs, and whether it is new."""
        if private_apis.has_global_hooks():
            raise NotImplementedError("there is a hook on all modules")
        self._request, has_loss = request, request.parameters is not None
        self._match: tuple[_Program, Sequence[Tensor], bool] | None = None
        with _TRACING, torch.set_grad_enabled(has_loss):
            results = self._cached(function, args, has_loss) if self._has_graphs else None
            if self._match is None:
                with _quietly(), private_apis.strict_tracing():
                    results = self._traced(function, args, has_loss)
        if self._match is None:
            raise NotImplementedError("torch.compile is turned off, or found nothing to trace")
        self._has_graphs = True
        return results, *self._match

    def _backend(self, graph: GraphModule, _: object) -> Callable[..., list[Tensor]]:
        programs: dict[tuple[object, ...], _Program] = {}

        def find_instead_of_running(*args: Tensor) -> list[Tensor]:
            parameters, threads, loop, leading = self._request
            leading_ids = set(map(id, leading))
            inputs = [*leading, *(each for each in args if id(each) not in leading_ids)] if leading else args
            indices = {id(tensor): index for index, tensor in enumerate(inputs)}
            parameter_indices = tuple(indices.get(id(parameter)) for parameter in parameters or ())
            # A tied weight appears as several inputs, and is always read from the last of them.
            sources = tuple(
                indices[id(each)] if leading or each.requires_grad else i for i, each in enumerate(args)
            )
            if is_new := (key := (parameter_indices, sources, threads, loop)) not in programs:
                with _quietly():
                    programs[key] = _Program(graph, inputs, sources, parameter_indices, threads, loop)
            self._match = programs[key], inputs, is_new
            return programs[key].outputs

        return find_instead_of_running


def _step(
    function: Callable[..., Any], fixed: tuple[object, ...], carry: list[Tensor], rows: list[Tensor]
) -> list[Tensor]:
    next_carry, outputs = function(*fixed, list(carry), list(rows))
    # Without a clone, the tracer gives no separate output to a tensor that is repeated or is also an input.
    return [each.clone() for each in (*next_carry, *outputs)]


def _call(function: Callable[..., Any], args: tuple[object, ...], has_loss: bool) -> object:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no cached graph matched, so the caller will trace a new one
    if not has_loss:
        return function(*args)
    loss, rest = function(*args)
    return loss, map_nested(Tensor.detach, rest)


class _Program:
    """A graph and the gradient of its loss, ready to run on an engine.

    Args:
        sources: for each input of `graph`, its index in `inputs`.
        parameter_indices: for each parameter, its index in `inputs`, or None if the graph does not use it.
    """

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[Tensor],
        sources: Sequence[int],
        parameter_indices: Sequence[int | None],
        threads: int,
        loop: LoopShape | None,
    ) -> None:
        self._parameter_indices = parameter_indices
        trained = [index for index in parameter_indices if index is not None]

        def with_gradient(*tensors: Tensor) -> list[Tensor]:
            versions = [private_apis.write_count(tensor) for tensor in tensors]
            outputs = list(graph(*(tensors[index] for index in sources)))
            if versions != [private_apis.write_count(tensor) for tensor in tensors]:
                raise NotImplementedError("it changes a tensor in place, as batch norm does")
            if parameter_indices:
                (loss,) = (output for output in outputs if output.requires_grad)
                outputs += torch.autograd.grad(loss, [tensors[i] for i in trained], materialize_grads=True)
            return [output.detach() for output in outputs]

        is_cpu = all(tensor.is_cpu for tensor in inputs)
        examples = [tensor.detach().requires_grad_(i in trained) for i, tensor in enumerate(inputs)]
        aten_graph = make_fx(with_gradient, DECOMPOSITIONS if is_cpu else {}, tracing_mode="fake")(*examples)
        input_storages = {_storage_of(node) for node in aten_graph.graph.find_nodes(op="placeholder")}
        for node in aten_graph.graph.nodes:
            operation = private_apis.operation_of(node)
            if operation and operation.changes_an_argument and _storage_of(node) in input_storages:
                raise NotImplementedError("it changes a tensor in place, through its .data")
            if operation and operation.may_draw and _is_random(node, operation.argument_names):
                raise NotImplementedError("it draws random numbers, as dropout does")
        output_node: Any = aten_graph.graph.output_node()
        results = [node.meta["val"] for node in output_node.args[0]]
        forward = results[: len(results) - len(trained)]
        self.outputs = [torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in forward]
        self._addresses: list[int] = []
        self._copies: list[Tensor] = []
        detached = [tensor.detach() for tensor in inputs]
        if is_cpu:
            from rlkit.capture.onnx_engine import OnnxEngine  # a GPU run needs no ONNX libraries

            self._engine: Engine = OnnxEngine(aten_graph, detached, threads, loop)
        else:
            self._engine = CudaEngine(aten_graph, loop)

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
        self._addresses = []  # in case binding fails halfway
        indexed = list(zip(gradients, self._parameter_indices, strict=True))
        run = self._engine.bind(inputs, [*outputs, *(grad for grad, index in indexed if index is not None)])
        if not (unused := [grad for grad, index in indexed if index is None]):
            return run

        def run_and_clear() -> None:
            run()
            private_apis.zero_all(unused)

        return run_and_clear


def _storage_of(node: torch.fx.Node) -> int | None:
    value = node.meta.get("val")
    return private_apis.storage_id(value) if isinstance(value, Tensor) else None


def _is_random(node: torch.fx.Node, names: Sequence[str]) -> bool:
    """torch tags attention as random because of its dropout, but the dropout rate is usually 0."""
    return "dropout_p" not in names or bool(
        (dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p")
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences the tracers, whose warnings concern torch's internals. Real problems are raised as errors."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"), without_collecting():
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
