"""Several learners, through torch.distributed's default group. With one process, these do nothing."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

T = TypeVar("T")


def join_ranks() -> None:
    """Under torchrun, join the other ranks and take this one's GPU. Call it before making anything."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ and not dist.is_initialized():
        # NCCL cannot give two ranks one GPU, and gloo can.
        has_own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
        # The others wait while the first evaluates. A rank that dies is noticed by its connection.
        dist.init_process_group(backend, timeout=timedelta(days=7))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size() > 1 else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def all_gather(value: T) -> list[T]:
    """Every rank's value, in their order. Like all that follows, every rank must call it."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        # As bytes from cloudpickle, which takes whatever an env's info may hold.
        dist.all_gather_object(values, cloudpickle.dumps(value))
        return [cloudpickle.loads(each) for each in values]
    return values


def broadcast(value: Any) -> Any:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def broadcast_module(module: torch.nn.Module) -> None:
    for tensor in module.state_dict().values() if world_size() > 1 else ():
        _in_place(dist.broadcast, tensor, 0)


def all_reduce_mean(values_and_weight: torch.Tensor, weight: float) -> None:
    """Make all but the last entry their weighted mean over the ranks. The last is room for the weight."""
    if world_size() > 1:
        values_and_weight[-1] = 1
        _in_place(dist.all_reduce, values_and_weight.mul_(weight))
        values_and_weight /= values_and_weight[-1].clone()


def _in_place(collective: Callable[..., Any], tensor: torch.Tensor, *args: Any) -> None:
    """gloo takes no MPS tensors, so those go by way of the CPU."""
    carried = tensor.cpu() if tensor.is_mps else tensor
    collective(carried, *args)
    if carried is not tensor:
        tensor.copy_(carried)
