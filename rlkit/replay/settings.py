"""The options of a replay."""

from dataclasses import dataclass

from rlkit import checks


@dataclass(frozen=True)
class ReplaySettings:
    replay_size: int = 1_000_000
    """The latest steps to keep."""
    gamma: float = 0.99
    """Discount for a step, or for a unit of time if the env gives durations."""
    n_step: int = 1
    """Rewards to sum before bootstrapping."""
    clip_rewards: bool = False
    """Learn from rewards cut to -1 and 1, as is usual on Atari. Logs keep the env's own."""
    prioritized: bool = False
    """Replay what had a large error more often."""
    priority_alpha: float = 0.6
    """A priority is the error to this power."""
    compress: bool = False
    """Keep images compressed with lz4, which loses nothing."""
    replay_dir: str | None = None
    """A folder on whose disk to keep the replay, instead of in memory."""

    def __post_init__(self) -> None:
        checks.fields(self, checks.count, "replay_size", "n_step")
        checks.fields(self, checks.fraction, "gamma", "priority_alpha")
        checks.fields(self, checks.flag, "clip_rewards", "prioritized", "compress")
        checks.fields(self, checks.path, "replay_dir")
