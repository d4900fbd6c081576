"""Samplers: they step envs with an agent's weights and deliver batches."""

from rlkit.samplers.base import Sampler
from rlkit.samplers.device import DeviceSampler
from rlkit.samplers.parallel import AsyncSampler, CpuSampler, GpuSampler, RaySampler
from rlkit.samplers.serial import SerialSampler

SAMPLERS: dict[str, type[Sampler]] = {
    kind.mode: kind
    for kind in (SerialSampler, CpuSampler, GpuSampler, AsyncSampler, RaySampler, DeviceSampler)
}

__all__ = [
    "SAMPLERS",
    "AsyncSampler",
    "CpuSampler",
    "DeviceSampler",
    "GpuSampler",
    "RaySampler",
    "Sampler",
    "SerialSampler",
]
