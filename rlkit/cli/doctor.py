"""`rlkit doctor`."""

import platform
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import torch

import rlkit
from rlkit.buffers import allocate
from rlkit.cli import flags
from rlkit.errors import RlkitError
from rlkit.settings import Settings
from rlkit.system import uses_linux_apis
from rlkit.system.resources import free_memory, usable_cores


@dataclass(frozen=True)
class DoctorFlags(Settings):
    """Show versions and resources, and run a matmul and a convolution on each device."""


def main(args: Sequence[str]) -> None:
    flags.parse(DoctorFlags, args, "doctor")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    _print_field("rlkit", rlkit.__version__)
    _print_field("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _print_field("torch", f"{torch.__version__}, built with {build}")
    for package in ("gymnasium", "numpy"):
        _print_field(package, version(package))
    _print_field("usable cores", str(usable_cores()))
    _print_field(
        "free memory",
        ", ".join(f"{name} {size / 2**30:.1f} GiB" for name, size in free_memory(shared=True).items()),
    )

    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    devices += ["mps"] if torch.backends.mps.is_available() else []
    failed = []
    for name in ("shared memory", *devices):
        try:
            _print_field(name, f"ok, {_try_device(name) if name in devices else _try_shared_memory()}")
        except Exception as error:
            _print_field(name, f"FAILED: {error}\n{likely_cause(str(error))}")
            failed.append(name)
    if not torch.cuda.device_count():
        _print_field(
            "cuda", f"none. {why_no_cuda(torch.version.cuda, shutil.which('nvidia-smi') is not None)}"
        )
    if failed:
        raise RlkitError(f"{', '.join(failed)} failed.")


def why_no_cuda(built_with: str | None, has_driver: bool) -> str:
    if not has_driver:
        return "No NVIDIA driver is installed (there is no nvidia-smi). In Docker, pass --gpus all."
    if not built_with:
        return "There is an NVIDIA driver, but this is a CPU build of torch. Use environment_cuda.yml."
    return (
        f"The driver may be too old for CUDA {built_with} (nvidia-smi shows the newest that it takes), "
        "or CUDA_VISIBLE_DEVICES may hide the GPUs."
    )


def likely_cause(message: str) -> str:
    causes = {
        "no kernel image": "This torch build lacks the GPU's architecture. Install one that has it.",
        "driver": "The NVIDIA driver is too old for this torch. Update it, or use a build for an older CUDA.",
        "out of memory": "Something else is using this device's memory.",
        "cudnn": "Another cuDNN may be shadowing torch's own. Check LD_LIBRARY_PATH.",
        "/dev/shm": "Give /dev/shm more room. In Docker, pass --shm-size.",
    }
    matches = (cause for symptom, cause in causes.items() if symptom in message.lower())
    return next(matches, "The installation may be broken. Make its environment afresh.")


def _try_device(name: str) -> str:
    generator = torch.Generator().manual_seed(0)
    matrix, image, kernel = (
        torch.rand(shape, generator=generator) for shape in ((64, 64), (2, 3, 16, 16), (8, 3, 3, 3))
    )
    trials: Sequence[tuple[Callable[..., torch.Tensor], Sequence[torch.Tensor]]] = (
        (torch.matmul, (matrix, matrix)),
        (torch.conv2d, (image, kernel)),
    )
    for operation, inputs in trials:
        result = operation(*(tensor.to(name) for tensor in inputs)).cpu()
        # The tolerance is loose because GPUs may round to TensorFloat-32.
        torch.testing.assert_close(
            result, operation(*(tensor.double() for tensor in inputs)).float(), rtol=1e-2, atol=0
        )
    model = f" on {torch.cuda.get_device_name(name)}" if name.startswith("cuda") else ""
    return f"matmul and convolution{model}"


def _try_shared_memory() -> str:
    allocate(np.uint8(0), (2**20,), shared=True)[:] = 1
    return "by memfd, which the size of /dev/shm does not limit" if uses_linux_apis() else "by name"


def _print_field(name: str, text: str) -> None:
    print(f"{name:<14} {text}", flush=True)
