"""Checking that there is enough memory before allocating it."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from rlkit.errors import NotEnoughMemoryError
from rlkit.system.resources import free_memory, is_in_memory

# The rest is left for the envs, the model's activations and Python itself.
USABLE_SHARE = 0.9


def require_memory(
    what: str,
    needs: Mapping[str, int],
    advise: Callable[[float], str],
    *,
    shared: bool = False,
    device: torch.device | None = None,
    folder: Path | None = None,
) -> None:
    """Raise unless the total of `needs` (bytes by field) fits in memory, or on the disk of `folder`.

    `advise` takes the fraction of the request that would fit, and returns advice for the error message.
    """
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = {f"GPU memory ({device})": torch.cuda.mem_get_info(device)[0] + cached}
    elif folder:
        free = {f"the disk of {folder}": shutil.disk_usage(folder).free}
        free |= free_memory() if is_in_memory(folder) else {}
    else:
        free = free_memory(shared)
    tightest = min(free, key=free.__getitem__)
    total, usable = sum(needs.values()), USABLE_SHARE * free[tightest]
    if total <= usable:
        return
    lines = [
        f"Not enough memory for {what}: {_gib(total)} needed, and {_gib(usable)} usable "
        f"({USABLE_SHARE:.0%} of what is free), limited by {tightest}.",
        "Needed:",
        *(f"  {_gib(size):>15}  {name}" for name, size in sorted(needs.items(), key=lambda need: -need[1])),
        "Free:",
        *(f"  {_gib(size):>15}  {name}" for name, size in free.items()),
        # Leave a margin, because free memory fluctuates and the advice should still hold on the next try.
        advise(0.9 * usable / total),
    ]
    raise NotEnoughMemoryError("\n".join(lines))


def _gib(size: float) -> str:
    return f"{size / 2**30:,.3f} GiB"
