"""Choosing a torch device, and checking that it exists."""

import torch

from rlkit.errors import UsageError, describe


def auto_device(worth_a_gpu: bool) -> tuple[torch.device, str]:
    """Returns the device that "auto" selects, and the reason for the choice."""
    gpu = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    if not gpu:
        return torch.device("cpu"), "there is no GPU"
    if not worth_a_gpu:
        return torch.device("cpu"), "a model this small is faster there"
    # Macs that lack the hardware, such as virtual machines, also report that MPS is available.
    if gpu == "mps" and (failure := backward_failure(gpu)):
        return torch.device("cpu"), f"a backward pass failed on mps, with {failure}"
    return torch.device(gpu), "the model is large enough to gain"


def backward_failure(device: str) -> str | None:
    """Runs a small convolution's backward pass on `device`. Returns what went wrong, or None."""
    try:
        with torch.enable_grad():
            kernel = torch.ones((1, 1, 2, 2), dtype=torch.float32, device=device, requires_grad=True)
            features = torch.conv2d(kernel.new_ones((1, 1, 3, 3)), kernel).relu().flatten(1)
            (gradient,) = torch.autograd.grad((features @ features.T).sum(), kernel)
        # Each of the four features is 4, and adds twice that to each weight's gradient.
        return None if gradient.flatten().tolist() == [32] * 4 else "a wrong gradient"
    except Exception as error:
        return describe(error).partition("\n")[0][:200]


def resolve_device(name: str | torch.device) -> torch.device:
    """Returns the named device, or raises if it is unavailable. It never falls back to another device."""
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise UsageError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if kind != "cpu":
        # `device_count` alone also counts GPUs whose driver is too old.
        usable_cuda = torch.cuda.device_count() if torch.cuda.is_available() else 0
        n_devices = usable_cuda if kind == "cuda" else int(torch.backends.mps.is_available())
        if int(index or 0) >= n_devices:
            raise UsageError(
                f"Device {name} is not there: torch {torch.__version__} finds {n_devices} {kind} devices. "
                "Use the device cpu, or run `rlkit doctor` for the likely cause."
            )
    return torch.device(name)
