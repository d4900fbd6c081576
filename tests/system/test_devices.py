"""Devices that turn out to do less than they say."""

import numpy as np
import pytest
import torch

from rlkit import distributed
from rlkit.errors import RlkitWarning
from rlkit.system.devices import auto_device, backward_failure
from rlkit.system.shared_block import SharedBlock


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="needs a torch without MPS")
def test_auto_passes_over_an_mps_that_cannot_learn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device, reason = auto_device(worth_a_gpu=True)
    assert device.type == "cpu"
    assert "a backward pass failed on mps" in reason
    with torch.no_grad():
        assert backward_failure("cpu") is None


def test_ranks_exchange_mps_tensors_on_the_cpu(monkeypatch):
    class OnMps(torch.Tensor):
        is_mps = True

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

    def add_the_other_rank(tensor):
        assert not tensor.is_mps
        tensor += torch.tensor([10.0, 1.0])

    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", add_the_other_rank)
    distributed.all_reduce_mean(own := torch.tensor([2.0, 0.0]).as_subclass(OnMps), weight=3)
    assert own[0] == (3 * 2 + 10) / 4


@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_failed_pin_is_one_warning_and_leaves_cuda_usable():
    block, runtime, device = SharedBlock(4096), torch.cuda.cudart(), torch.zeros(1, device="cuda").device
    np.asarray(block)[:] = 1
    # CUDA refuses to register the same memory twice.
    torch.cuda.check_error(runtime.cudaHostRegister(block.address, block.size, 0))
    try:
        with pytest.warns(RlkitWarning, match="could not be pinned") as caught:  # noqa: PT031
            block.pin(device)
            block.pin(device)
        assert len(caught) == 1
        assert torch.from_numpy(np.asarray(block)).to(device).sum().item() == 4096
    finally:
        runtime.cudaHostUnregister(block.address)
