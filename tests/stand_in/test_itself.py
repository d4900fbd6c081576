"""The stand-in refuses and counts what CUDA would."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.stand_in import counted

pytestmark = pytest.mark.stand_in


def recorded(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.zeros(()).add_(x[0]), "same device"),
        (lambda x: nn.Linear(3, 1)(x), "same device"),
        (lambda x: torch.ones(3)[x.long()], "indices on the CPU"),
        (lambda x: x.numpy(), "to numpy"),
        (pickle.dumps, "was pickled"),
        (lambda x: torch.rand(1, generator=torch.Generator(), device="cuda"), "generator on cpu"),
        (lambda x: torch.rand(1, generator=torch.Generator("cuda")), "generator on cuda"),
        (lambda x: recorded(x.sum().item), "may not wait"),
        (lambda x: recorded(lambda: x.copy_(torch.ones(3))), "pinned copy"),
        (lambda x: nn.GRU(3, 2).cuda().eval()(x[None])[0].sum().backward(), "training mode"),
    ],
)
def test_it_refuses(fault, told):
    with pytest.raises((RuntimeError, TypeError), match=told):
        fault(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("use", "syncs", "uploads", "downloads"),
    [
        (lambda x: torch.where(x > 0, x, 0).sum() * torch.tensor(2), 0, 0, 0),
        (lambda x: x.__setitem__(x > 0, 1), 0, 0, 0),
        (lambda x: nn.functional.one_hot(x.long(), 2), 0, 0, 0),
        (lambda x: x[x > 0], 1, 0, 0),
        (lambda x: x.nonzero(), 1, 0, 0),
        (lambda x: x[0].item(), 1, 0, 0),
        (lambda x: bool(x.all()), 1, 0, 0),
        (lambda x: x.tolist(), 1, 0, 1),
        (lambda x: x[[0, 1]], 1, 1, 0),
        (lambda x: x.new_tensor([1]), 1, 1, 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0, 1, 0),
    ],
)
def test_it_counts(use, syncs, uploads, downloads):
    x = torch.ones(3, device="cuda")
    with counted() as counts:
        use(x)
    assert (counts.syncs, counts.pageable_uploads, counts.downloads) == (syncs, uploads, downloads)


def test_copies_gradients_and_random_numbers_stay_on_the_device():
    layer = copy.deepcopy(nn.Linear(2, 1).to("cuda"))
    hosts = torch.get_rng_state()
    layer(torch.randn(3, 2, device="cuda")).sum().backward()
    assert layer.bias.grad.device == torch.device("cuda:0")
    assert layer.bias.grad.tolist() == [3]
    assert torch.equal(hosts, torch.get_rng_state())
    once, again = (
        torch.rand(4, generator=torch.Generator("cuda").manual_seed(1), device="cuda") for _ in "ab"
    )
    assert once.is_cuda
    assert torch.equal(once, again)


def test_a_copy_that_does_not_block_needs_a_wait():
    host, event = torch.zeros(2, pin_memory=True), torch.cuda.Event()
    host.copy_(torch.ones(2, device="cuda"), non_blocking=True)
    event.record()
    assert host.tolist() != [1, 1]
    event.synchronize()
    assert host.tolist() == [1, 1]
    host.to("cuda", non_blocking=True)
    host.numpy()[0] = 5
    with pytest.raises(RuntimeError, match="pinned memory was changed"):
        torch.cuda.synchronize()


def test_a_graph_runs_only_when_replayed_and_on_the_memory_that_it_recorded():
    x = torch.ones(2, device="cuda")
    first = x.detach()
    graph, doubled = recorded(lambda: 2 * x.add_(1))
    assert x.tolist() == [1, 1]
    x.data = torch.zeros(2, device="cuda")
    first.fill_(10)
    with counted() as counts:
        graph.replay()
    assert (counts.graph_launches, counts.operations) == (1, 0)
    assert doubled.tolist() == [22, 22]
