"""Trees of [T, B] arrays, allocated from an example after a check that there is enough memory."""

from rlkit.buffers.allocation import Shard, allocate, pin, seal
from rlkit.buffers.arrays import Array, ArrayOrTensor
from rlkit.buffers.batch import Batch
from rlkit.buffers.episodes import Episode, EpisodeTable
from rlkit.buffers.memory import require_memory
from rlkit.buffers.tree import Field, Tree, leaves, map_leaves, to_device

__all__ = [
    "Array",
    "ArrayOrTensor",
    "Batch",
    "Episode",
    "EpisodeTable",
    "Field",
    "Shard",
    "Tree",
    "allocate",
    "leaves",
    "map_leaves",
    "pin",
    "require_memory",
    "seal",
    "to_device",
]
