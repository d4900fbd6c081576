"""Gymnasium and old gym envs behind one checked interface, with their masks found."""

from rlkit.adapters.group import EnvGroup
from rlkit.adapters.masks import MaskSource
from rlkit.adapters.source import EnvSource
from rlkit.adapters.spec import EnvSpec

__all__ = ["EnvGroup", "EnvSource", "EnvSpec", "MaskSource"]
