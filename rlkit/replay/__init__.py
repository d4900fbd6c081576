"""Experience replay. Priorities, n-step returns, sequences and compression are options of one `Replay`."""

from rlkit.replay.replay import Replay, Sample
from rlkit.replay.storage import ReplaySettings

__all__ = ["Replay", "ReplaySettings", "Sample"]
