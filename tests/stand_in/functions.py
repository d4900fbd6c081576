"""torch's Python functions: those that name a device, move a tensor, or tell where it is."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.stand_in import memory
from tests.stand_in.memory import DEVICE, is_on_device, put_on_device, tensors_in, unwatched
from tests.stand_in.stream import STREAM

_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_RNNS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


def names_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class Functions(TorchFunctionMode):
    def __init__(self, operations):
        super().__init__()
        self._operations = operations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _OWN:
            return _OWN[func](*args, **kwargs)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            made = self.__torch_function__(func, types, args, kwargs | {"pin_memory": False})
            return _pinned_copy(made)
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], _like(args[0]) | kwargs
        device, has_device_inputs = kwargs.get("device"), any(map(is_on_device, tensors_in((args, kwargs))))
        is_for_device = has_device_inputs if device is None else names_cuda(device)
        if device is not None and is_for_device:
            kwargs = kwargs | {"device": "cpu"}
        if func in _FROM_DATA:
            if has_device_inputs and not isinstance(args[0], Tensor):
                return _moved(func(_numbers(args[0]), *args[1:], **kwargs), names_cuda(device))
            return _moved(func(*args, **kwargs), is_for_device)
        if (generator := kwargs.get("generator")) is not None:
            _check_generator(generator, is_for_device)
        if is_for_device != has_device_inputs and tensors_in(args[:1]):
            with unwatched():  # such as zeros_like, for the other device
                made = func(*args, **kwargs)
            return put_on_device(made) if is_for_device else made
        before, self._operations.makes_on_device = self._operations.makes_on_device, is_for_device
        try:
            result = func(*args, **kwargs)
        finally:
            self._operations.makes_on_device = before
        if func in _RNNS and is_for_device:
            _refuse_backward_in_eval_mode(args, result)
        return result


def _like(tensor):
    return {"dtype": tensor.dtype, "device": _device_of(tensor)}


def _numbers(data):
    if isinstance(data, list | tuple):
        return [_numbers(part) for part in data]
    return data.item() if isinstance(data, Tensor) else data


def _check_generator(generator, is_for_device):
    if names_cuda(generator.device) != is_for_device:
        raise RuntimeError(f"stand-in: a generator on {generator.device} cannot draw for the other device")
    if is_for_device and STREAM.recording and generator not in STREAM.recording.generators:
        raise RuntimeError("stand-in: a graph can only draw from a generator that is registered with it")


def _refuse_backward_in_eval_mode(args, result):
    def refuse(_):
        raise RuntimeError("stand-in: cudnn RNN backward can only be called in training mode")

    is_packed = isinstance(args[3], list)
    if not args[7 if is_packed else 6]:
        for tensor in result:
            if tensor.requires_grad:
                tensor.register_hook(refuse)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, non_blocking):
        with unwatched():
            copy, is_download = torch.empty_like(tensor), is_on_device(tensor)
            if not is_download:
                put_on_device(copy)
            elif non_blocking:
                memory.pin(copy)
            STREAM.transfer(copy, tensor, non_blocking)
        return copy

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, False), None


def _moved(tensor, to_device, non_blocking=False):
    return tensor if is_on_device(tensor) == to_device else _Transfer.apply(tensor, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = _device_of(args[0])
    converted = tensor.to(
        dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format
    )
    if device is None:
        return converted
    return (
        converted.to(device) if device.type == "meta" else _moved(converted, names_cuda(device), non_blocking)
    )


def _device_of(tensor):
    return DEVICE if is_on_device(tensor) else tensor.device


def _numpy(tensor, *, force=False):
    if is_on_device(tensor) and not force:
        raise TypeError("stand-in: can't convert cuda:0 device type tensor to numpy")
    tensor = _moved(tensor, False)
    with unwatched():
        return tensor.numpy(force=force)


def _pinned_copy(tensor):
    if is_on_device(tensor):
        raise RuntimeError("stand-in: only tensors on the CPU can be pinned")
    return tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())


def _deep_copy(tensor, memo):
    with unwatched():
        copy = tensor.__deepcopy__(memo)
    for each in tensors_in([copy, copy.grad]) if is_on_device(tensor) else ():
        put_on_device(each)
    return copy


def _one_hot(tensor, num_classes=-1):
    """Only on the CPU does torch read the indices back to check them."""
    classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return tensor.new_zeros((*tensor.shape, classes)).scatter_(-1, tensor[..., None], 1)


def _text(tensor, **options):
    with unwatched():
        return tensor.__repr__(**options) + " on the stand-in" * is_on_device(tensor)


_OWN = {
    Tensor.device.__get__: _device_of,
    Tensor.is_cuda.__get__: is_on_device,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor: _moved(tensor, False),
    Tensor.cuda: lambda tensor, device=None, non_blocking=False: _moved(tensor, True, non_blocking),
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda tensor, dtype=None: _numpy(tensor).astype(
        dtype or _numpy(tensor).dtype, copy=False
    ),
    Tensor.tolist: lambda tensor: _numpy(tensor, force=True).tolist(),
    Tensor.pin_memory: _pinned_copy,
    Tensor.is_pinned: memory.is_pinned,
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.__deepcopy__: _deep_copy,
    Tensor.__repr__: _text,
    torch.nn.functional.one_hot: _one_hot,
}
