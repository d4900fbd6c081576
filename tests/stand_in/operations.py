"""torch's basic operations: where their results lie, which make the host wait, and what a graph records."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.stand_in.memory import is_on_device, put_on_device, tensors_in, unwatched
from tests.stand_in.stream import STREAM

aten = torch.ops.aten
DEFAULT_GENERATOR = torch.Generator()
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


class Operations(TorchDispatchMode):
    makes_on_device = False
    """Inside a call on the device. To torch's own code that is the CPU, so its new tensors name the CPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with unwatched():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        on_host = [tensor for tensor in tensors if not is_on_device(tensor)]
        if len(on_host) == len(tensors) and (tensors or not self.makes_on_device):
            return func(*args, **kwargs)
        if on_host and func is aten.copy_.default:
            STREAM.transfer(*args[:2], non_blocking=len(args) > 2 and args[2])
            return args[0]
        if func.overloadpacket in _INDEXING:
            args = _indexing_on_device(func, *args)
        elif any(tensor.ndim for tensor in on_host) or not all(
            map(is_on_device, _written(func, args, kwargs))
        ):
            raise RuntimeError(f"stand-in: expected all tensors to be on the same device, in {func}")
        elif _waits(func, args, kwargs):
            STREAM.synchronize()
        if STREAM.error and func.overloadpacket not in _NO_KERNEL:
            error, STREAM.error = STREAM.error, None
            raise RuntimeError(f"stand-in: CUDA error {error}, from an earlier call")
        if STREAM.recording:
            result = _record(func, args, kwargs)
        else:
            STREAM.count("operations", func.overloadpacket not in _NO_KERNEL)
            result = _launch(func, args, kwargs)
        for tensor in tensors_in(result):
            put_on_device(tensor)
        return result


def _waits(func, args, kwargs):
    if func in (aten.masked_fill.Tensor, aten.masked_fill_.Tensor):
        return is_on_device(args[2])  # it reads the value back
    return not _WAITING_TAGS.isdisjoint(func.tags) and kwargs.get("output_size") is None


def _indexing_on_device(func, tensor, indices, *rest):
    """CUDA uploads any indices that are on the host, and counts a boolean mask's entries there."""
    if not is_on_device(tensor):
        raise RuntimeError("stand-in: a tensor on the CPU needs indices on the CPU")
    given = tensors_in(indices)
    masks = [index for index in given if index.dtype == torch.bool and is_on_device(index)]
    is_one_number = bool(rest) and rest[0].numel() == 1 and not is_on_device(rest[0])
    if is_one_number and len(masks) == len(given) == 1:
        return tensor, indices, *rest  # which becomes masked_fill_
    if rest and rest[0].ndim and not is_on_device(rest[0]):
        raise RuntimeError(f"stand-in: expected all tensors to be on the same device, in {func}")
    for _ in masks:
        STREAM.synchronize()
    return tensor, *tree_map_only(torch.Tensor, _uploaded, (indices, *rest))


def _uploaded(tensor):
    if is_on_device(tensor):
        return tensor
    STREAM.transfer(copy := put_on_device(torch.empty_like(tensor)), tensor, non_blocking=False)
    return copy


def _written(func, args, kwargs):
    if not func._schema.is_mutable:
        return []
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in arguments if each.is_write])


def _launch(func, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
        return func(*args, **kwargs)
    # Not every random operation takes a generator, so the device's state is lent to the CPU's.
    hosts = torch.get_rng_state()
    torch.set_rng_state(DEFAULT_GENERATOR.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        DEFAULT_GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _record(func, args, kwargs):
    """A graph keeps the device's addresses, and the values of numbers that are on the host."""

    def kept(tensor):
        return tensor.detach() if is_on_device(tensor) else tensor.clone()

    graph, (own_args, own_kwargs) = STREAM.recording, tree_map_only(torch.Tensor, kept, (args, kwargs))
    graph.overwritten += [(each, each.clone()) for each in _written(func, own_args, own_kwargs)]
    result = _launch(func, args, kwargs)
    outputs = [tensor.detach() for tensor in tensors_in(result)]

    def replay():
        for output, new in zip(outputs, tensors_in(_launch(func, own_args, own_kwargs)), strict=True):
            if output.data_ptr() != new.data_ptr():
                output.copy_(new)

    graph.steps.append(replay)
    return result
