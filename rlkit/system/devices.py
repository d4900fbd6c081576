"""Turning a device's name into a device that is really there."""

import torch

from rlkit.errors import UsageError


def auto_device(worth_a_gpu: bool) -> tuple[torch.device, str]:
    """The device that "auto" stands for, and why."""
    gpu = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    if not gpu:
        return torch.device("cpu"), "there is no GPU"
    if not worth_a_gpu:
        return torch.device("cpu"), "a model this small is faster there"
    return torch.device(gpu), "the model is large enough to gain"


def resolve_device(name: str | torch.device) -> torch.device:
    """The device of that name, or an error: never another device."""
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise UsageError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if kind != "cpu":
        # `device_count` alone also counts GPUs whose driver is too old.
        usable_cuda = torch.cuda.device_count() if torch.cuda.is_available() else 0
        found = usable_cuda if kind == "cuda" else int(torch.backends.mps.is_available())
        if int(index or 0) >= found:
            raise UsageError(
                f"Device {name} is not there: torch {torch.__version__} finds {found} {kind} devices. "
                "Use the device cpu, or run `rlkit doctor` for the likely cause."
            )
    return torch.device(name)
