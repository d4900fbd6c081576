"""Putting the stand-in in the place of `torch.cuda`, and under rlkit's tracer and action server."""

import functools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.fx import Graph
from torch.fx.node import map_aggregate

from rlkit.capture.cuda_engine import CudaEngine
from rlkit.capture.tracing import Tracer
from rlkit.samplers import parallel
from rlkit.samplers.workers import ServerWorker
from tests.stand_in import memory, stream
from tests.stand_in.functions import Functions, names_cuda
from tests.stand_in.memory import DEVICE, is_on_device, put_on_device, tensors_in
from tests.stand_in.operations import DEFAULT_GENERATOR, Operations
from tests.stand_in.stream import STREAM

NAME, MEMORY_BYTES = "a stand-in on the CPU, not a GPU", 2**36
_ALREADY_REGISTERED = 712
_OPERATIONS = Operations()
_FUNCTIONS = Functions(_OPERATIONS)
_REAL_GENERATOR = torch.Generator
_state = SimpleNamespace(is_shown=False)


@functools.cache
def install():
    """For the rest of this process, in this thread."""
    if torch.cuda.is_available():
        raise RuntimeError("There is a real GPU. Use it, or hide it with CUDA_VISIBLE_DEVICES=''.")
    vars(torch.cuda).update(_CUDA)
    torch.Generator = Generator
    torch.backends.cudnn.enabled = False
    # Unlike `device`, this also answers while the stand-in is hidden, so that the tracer picks CUDA's engine.
    torch.Tensor.is_cpu = property(_is_cpu)
    torch.Tensor.__reduce_ex__ = _refusing_the_device(torch.Tensor.__reduce_ex__)
    Tracer._trace = _hidden()(Tracer._trace)
    Graph.create_node = _naming_the_cpu(Graph.create_node)
    CudaEngine.__init__ = _with_graph_on_device(CudaEngine.__init__)
    CudaEngine.bind = _with_outputs_on_device(CudaEngine.bind)
    parallel.ServerWorker = ServerOnStandIn
    _show(True)


class ServerOnStandIn(ServerWorker):
    """Its process gets a stand-in of its own. Env workers get none, as they must not use CUDA."""

    def attach(self, heartbeat, stop):
        install()
        super().attach(heartbeat, stop)


class _AnyGenerator(type(_REAL_GENERATOR)):
    def __instancecheck__(cls, value):
        return isinstance(value, _REAL_GENERATOR)


class Generator(_REAL_GENERATOR, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls) if names_cuda(device) else _REAL_GENERATOR(device)

    device = DEVICE


def _show(wanted):
    if wanted != _state.is_shown:
        for mode in (_OPERATIONS, _FUNCTIONS):
            mode.__enter__() if wanted else mode.__exit__(None, None, None)
        _state.is_shown = wanted


@contextmanager
def _hidden():
    """torch's tracers cannot work through the stand-in, so they see the CPU tensors that are really there."""
    before = _state.is_shown
    _show(False)
    try:
        yield
    finally:
        _show(before)


def _is_cpu(tensor):
    with memory.unwatched():
        return torch._C.TensorBase.is_cpu.__get__(tensor) and not is_on_device(tensor)


def _refusing_the_device(reduce):
    def checked(tensor, protocol):
        if _state.is_shown and is_on_device(tensor):
            raise TypeError("stand-in: a CUDA tensor was pickled, which gives its reader a CUDA context")
        return reduce(tensor, protocol)

    return checked


def _naming_the_cpu(create_node):
    """For a traced function that has kept the device in a variable."""

    def renamed(value):
        return torch.device("cpu") if isinstance(value, torch.device) and names_cuda(value) else value

    def created(graph, op, target, args=None, kwargs=None, *rest, **options):
        args, kwargs = map_aggregate((args, kwargs), renamed)
        return create_node(graph, op, target, args, kwargs, *rest, **options)

    return created


def _with_graph_on_device(construct):
    """The traced graph names the CPU. A true mix of devices shows when `Captured` checks it against torch."""

    def constructed(engine, graph, *args, **options):
        for node in graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", DEVICE)
        graph.recompile()
        for constant in graph.buffers():
            if constant.ndim:
                put_on_device(constant)
        construct(engine, graph, *args, **options)

    return constructed


def _with_outputs_on_device(bind):
    def bound(engine, inputs, outputs, *args, **options):
        for tensor in tensors_in(outputs):
            put_on_device(tensor)
        return bind(engine, inputs, outputs, *args, **options)

    return bound


def _register(address, size, flags):
    if address in memory.pinned_sizes:
        STREAM.error = _ALREADY_REGISTERED
        return STREAM.error
    memory.pinned_sizes[address] = size
    return 0


def _unregister(address):
    del memory.pinned_sizes[address]
    return 0


def _check_error(code):
    if code:
        raise RuntimeError(f"stand-in: CUDA error {code}")


def _giving(value):
    return lambda *args, **options: value


_PROPERTIES = SimpleNamespace(name=NAME, total_memory=MEMORY_BYTES, major=0, minor=0)
_CUDA = {
    "is_available": lambda: _state.is_shown,
    "device_count": lambda: int(_state.is_shown),
    "current_device": _giving(0),
    "get_sync_debug_mode": _giving(0),
    "set_sync_debug_mode": _giving(None),
    "set_device": _giving(None),
    "device": _giving(nullcontext()),
    "get_device_name": _giving(NAME),
    "get_device_properties": _giving(_PROPERTIES),
    "is_bf16_supported": _giving(True),
    "mem_get_info": _giving((MEMORY_BYTES, MEMORY_BYTES)),
    "memory_allocated": _giving(0),
    "memory_reserved": _giving(0),
    "synchronize": lambda device=None: STREAM.synchronize(),
    "Stream": _giving(STREAM),
    "current_stream": _giving(STREAM),
    "stream": _giving(nullcontext()),
    "Event": stream.Event,
    "CUDAGraph": stream.Graph,
    "graph": stream.recording,
    "is_current_stream_capturing": lambda: STREAM.recording is not None,
    "default_generators": (DEFAULT_GENERATOR,),
    "manual_seed": DEFAULT_GENERATOR.manual_seed,
    "manual_seed_all": DEFAULT_GENERATOR.manual_seed,
    "get_rng_state": lambda device=None: DEFAULT_GENERATOR.get_state(),
    "set_rng_state": lambda state, device=None: DEFAULT_GENERATOR.set_state(state),
    "cudart": _giving(SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)),
    "check_error": _check_error,
}
