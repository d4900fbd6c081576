"""Distributed training over torch.distributed's default group. With one process, these are no-ops.

Every rank must call the collectives: `all_gather`, `broadcast`, `broadcast_module` and `all_reduce_mean`.
"""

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
    """Under torchrun, join the process group and select this rank's GPU. Call it before creating anything."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ and not dist.is_initialized():
        # Two ranks can share a GPU with gloo, but not with NCCL.
        has_own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
        # The timeout is long because ranks wait while rank 0 evaluates. A dead rank is still detected,
        # because its connection closes.
        dist.init_process_group(backend, timeout=timedelta(days=7))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size() > 1 else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def all_gather(value: T) -> list[T]:
    """Returns every rank's value, in rank order."""
    values: list[T] = [value] * world_size()
    if len(values) > 1:
        # Use cloudpickle, because an env's info may hold objects that pickle cannot handle.
        dist.all_gather_object(values, cloudpickle.dumps(value))
        return [cloudpickle.loads(each) for each in values]
    return values


def broadcast(value: object) -> Any:
    """Returns rank 0's value on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def broadcast_module(module: torch.nn.Module) -> None:
    for tensor in module.state_dict().values() if world_size() > 1 else ():
        _in_place(dist.broadcast, tensor, 0)


def all_reduce_mean(values_and_weight: torch.Tensor, weight: float) -> None:
    """Replace the values with their weighted mean over ranks. The last entry is scratch for the weight."""
    if world_size() > 1:
        values_and_weight[-1] = 1
        _in_place(dist.all_reduce, values_and_weight.mul_(weight))
        values_and_weight /= values_and_weight[-1].clone()


def _in_place(collective: Callable[..., object], tensor: torch.Tensor, *args: object) -> None:
    """Run `collective` on `tensor`. MPS tensors go through the CPU, because gloo does not support them."""
    staged = tensor.cpu() if tensor.is_mps else tensor
    collective(staged, *args)
    if staged is not tensor:
        tensor.copy_(staged)
