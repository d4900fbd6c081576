"""Gymnasium, vector and old gym envs behind one checked interface, with their masks found."""

from rlkit.adapters.masks import MaskSource
from rlkit.adapters.source import EnvSettings, EnvSource
from rlkit.adapters.spec import EnvSpec

__all__ = ["EnvSettings", "EnvSource", "EnvSpec", "MaskSource"]
