"""How a batch's episodes join those of the batches before and after it."""

from typing import NamedTuple

from rlkit.buffers.tree import Array
from rlkit.system.arrays import Values, namespace


class Edges(NamedTuple):
    """Host arrays [B]: all that episode statistics need of `first` and `valid`."""

    is_first_at_start: Array
    is_first_at_end: Array
    has_first: Array
    """Whether any row starts an episode."""
    last_steps: Array
    """The steps in this batch of the episode that is under way at its end."""


def find_edges(first: Values, valid: Values) -> list[Values]:
    """The fields of `Edges`, where `first` [T + 1, B] and `valid` [T, B] lie, and with no wait for a GPU."""
    xp = namespace(first)
    rows = xp.arange(len(first), dtype=xp.int32, device=first.device)[:, None]
    latest = xp.amax(first * rows, 0)
    return [first[0], first[-1], xp.any(first, 0), (valid & (rows[:-1] >= latest)).sum(0, dtype=xp.int32)]
