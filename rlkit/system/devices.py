"""Turning a device's name into a device that is really there."""

import torch

from rlkit.errors import UsageError


def resolve_device(name: str | torch.device, worth_a_gpu: bool = False) -> torch.device:
    """The device of that name. "auto" is CUDA if there is one and the model is `worth_a_gpu`."""
    if name == "auto":
        return torch.device("cuda" if worth_a_gpu and torch.cuda.is_available() else "cpu")
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise UsageError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if kind != "cpu":
        found = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
        if int(index or 0) >= found:
            raise UsageError(
                f"Device {name} is not there: torch {torch.__version__} finds {found} {kind} devices. "
                "Use the device cpu, or install a torch build that matches your hardware and driver."
            )
    return torch.device(name)
