"""Which memory counts as the device's, and which as pinned."""

import weakref
from contextlib import contextmanager

import torch

DEVICE = torch.device("cuda", 0)
pinned_sizes = {}
"""By address, since numpy's views of pinned memory are pinned too."""


@contextmanager
def unwatched():
    """For the stand-in's own use of torch."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_device(tensor):
    return hasattr(_storage(tensor), "on_stand_in")


def put_on_device(tensor):
    """The mark is on the storage, so that views and `.data` follow it."""
    _storage(tensor).on_stand_in = True
    return tensor


def is_pinned(tensor):
    address = _storage(tensor).data_ptr()
    return any(start <= address < start + size for start, size in list(pinned_sizes.items()))


def pin(tensor):
    storage = _storage(tensor)
    pinned_sizes[storage.data_ptr()] = storage.nbytes()
    weakref.finalize(storage, pinned_sizes.pop, storage.data_ptr(), None)
    return tensor


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []
