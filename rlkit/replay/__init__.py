"""Experience replay: one design, with options."""

from rlkit.replay.replay import Replay, Sample
from rlkit.replay.storage import ReplaySettings

__all__ = ["Replay", "ReplaySettings", "Sample"]
