"""A stand-in for a CUDA device, on the CPU. Passing on it is no evidence of a run on a GPU.

    pytest --stand-in -m stand_in       # what the ordinary suite runs, in a process of its own
    pytest --stand-in -m cuda -k NAME   # try any test that needs CUDA

Its tensors are CPU tensors that say they are on "cuda:0". It refuses what CUDA refuses: mixed devices,
`.numpy()`, a wait while a graph is recorded, and an RNN's backward pass in eval mode. A copy that does not
block is finished only at the next wait, and graphs replay on the memory that they were recorded with.

    with stand_in.counted() as counts:
        act(...)
    assert (counts.syncs, counts.uploads) == (1, 1)

It knows nothing of speed, kernels, autocast, NCCL, several streams or other threads. While a function is
traced, `tensor.device` is the CPU.
"""

from tests.stand_in.installing import install
from tests.stand_in.stream import Counts, counted

__all__ = ["Counts", "counted", "install"]
