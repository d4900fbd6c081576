"""Samplers: they step envs with an agent's weights and deliver batches."""

from rlkit.samplers.base import Sampler
from rlkit.samplers.cpu import CpuSampler
from rlkit.samplers.serial import SerialSampler

__all__ = ["CpuSampler", "Sampler", "SerialSampler"]
