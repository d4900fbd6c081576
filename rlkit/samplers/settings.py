"""The settings of all samplers. To add an option, declare it here and read it from `self.settings`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rlkit.adapters import EnvSettings
from rlkit.settings import Count, CountOrZero, Limit, OnlyIf, Seed

Mode = Literal["serial", "cpu", "gpu", "async", "ray", "device"]


def _only_in(*modes: Mode) -> OnlyIf:
    fix = f"Choose the mode {modes[0]} (--mode {modes[0]}, {modes[0].capitalize()}Sampler)"
    return OnlyIf(lambda settings: settings.mode in modes, f"in {{0.mode}} mode. {fix}")


@dataclass(frozen=True)
class SamplerSettings(EnvSettings):
    section = "sampler"

    seed: Seed | None = None
    """Seed of the envs and the action noise. In a config it seeds the whole run. Default: drawn, and
    recorded."""
    mode: Mode = "serial"
    """serial: all in this process. cpu: workers step and act. gpu: workers step and a server acts.
    async: sampling goes on while the algo learns. ray: Ray actors step and act.
    device: a vector env in torch, with all of training on its device."""
    n_envs: Count = 8
    """Envs that are stepped side by side."""
    horizon: Count = 128
    """Time steps of each env in a batch."""
    workers: Annotated[Count | None, _only_in("cpu", "gpu", "async", "ray")] = None
    """Worker processes or Ray actors, at most one for each env. Default: the usable cores, less those for a
    server and an async learner."""
    inference: Annotated[Literal["server", "workers"] | None, _only_in("async")] = None
    """Who acts in async mode: each worker on its CPU, or a server on the agent's device. Default: a server
    if the device may be a GPU."""
    address: Annotated[str | None, _only_in("ray")] = None
    """The cluster to join in ray mode. Default: a Ray that this program has started, or else a local one."""
    overlap: Annotated[bool, _only_in("ray", "device")] = False
    """In ray or device mode, sample the next batch while the algo learns, with weights one update old."""
    timeout: Limit = 300.0
    """Seconds that one call of an env may take before it counts as stuck."""
    restarts: CountOrZero = 0
    """How many times a failed env or worker is made anew, before a failure ends the run."""
