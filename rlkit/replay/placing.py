"""A replay's arrays are numpy's in host memory, and tensors on a GPU. This is what differs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array, require_memory
from rlkit.buffers.tree import dtype_on
from rlkit.capture import uploaded
from rlkit.errors import NotEnoughMemoryError

# What a replay on a GPU leaves free, as a share of its own size. Simulators take more memory as they run.
_SPARE_SHARE = 0.5


def gpu_of(values: Any) -> torch.device | None:
    return values.device if isinstance(values, Tensor) and values.device.type != "cpu" else None


def placed(arrays: Sequence[Any], gpu: torch.device | None) -> Sequence[Any]:
    """On `gpu` by one upload, or without one as they are."""
    return arrays if gpu is None else uploaded(arrays, gpu)


def contiguous(values: Any) -> Any:
    return values.contiguous() if isinstance(values, Tensor) else np.ascontiguousarray(values)


def where_true(values: Any, chosen: Array) -> Any:
    """`values[chosen]`, which on a GPU would wait for the count."""
    return values[tuple(placed(chosen.nonzero(), gpu_of(values)))]


def tensor_dtype(example: Array, gpu: torch.device) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype_on(gpu, example.dtype))).dtype


def require_room_on(gpu: torch.device, what: str, needs: Mapping[str, int]) -> None:
    spare = {"(left free for the simulator)": int(_SPARE_SHARE * sum(needs.values()))}
    require_memory(what, {**needs, **spare}, "{:.0%} of this replay_size would fit.".format, device=gpu)


def zeros_on(gpu: torch.device, example: Sequence[Array], length: int) -> list[Tensor]:
    require_room_on(gpu, "the replay", {"its arrays": length * sum(leaf.nbytes for leaf in example)})
    try:
        return [torch.zeros((length, *x.shape), dtype=tensor_dtype(x, gpu), device=gpu) for x in example]
    except RuntimeError as error:  # another process was quicker, or MPS has a limit of its own
        raise NotEnoughMemoryError(f"Not enough memory for the replay on {gpu}: {error}") from None
