"""Large state that checkpoints share instead of each writing it again."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlkit.buffers.tree import Array


@dataclass(eq=False)
class Piece:
    """Named arrays that never change, as a value in a `state_dict`.

    The first checkpoint to hold it writes a file and notes it here, and later ones link to that file.
    """

    read: Callable[[], dict[str, Array]]
    path: Path | None = None
    sha256: str = ""

    @property
    def is_saved(self) -> bool:
        return self.path is not None and self.path.exists()
