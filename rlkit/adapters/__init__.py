"""One checked interface to gymnasium, vector and old gym envs, which also finds their action masks."""

from rlkit.adapters.masks import MaskSource
from rlkit.adapters.source import EnvSettings, EnvSource
from rlkit.adapters.spec import EnvSpec

__all__ = ["EnvSettings", "EnvSource", "EnvSpec", "MaskSource"]
