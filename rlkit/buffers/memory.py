"""The check that comes before memory is taken."""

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
    """Refuse unless `needs`, in bytes by field, fit together under every limit, or on the disk of `folder`.

    `advise` is given the share of the request that would fit, and says what to change.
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
        # Free memory drifts, and the advice should still hold at the next try.
        advise(0.9 * usable / total),
    ]
    raise NotEnoughMemoryError("\n".join(lines))


def _gib(size: float) -> str:
    return f"{size / 2**30:,.3f} GiB"
