"""What the CPU engine changes in a graph, and in torch's exporter."""

import pkgutil

import pytest
import torch
from torch import nn

from rlkit import private_apis
from rlkit.capture import Captured

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")


def captured(function, *tensors, **options):
    options |= {"device": torch.device("cpu"), "enabled": True, "as_arrays": False}
    return Captured("f").prepare(function, **options)(*tensors)


def test_the_gradient_of_a_matrix_times_a_vector():
    torch.manual_seed(0)
    x, vector = torch.randn(32, 7), nn.Parameter(torch.randn(7))
    vector.grad = torch.zeros(7)

    def loss(x):
        return (x @ vector).tanh().sum() + torch.addmv(vector, x.T, x[:, 0]).square().mean(), ()

    captured(loss, x, parameters=[vector])
    torch.testing.assert_close(vector.grad, torch.autograd.grad(loss(x)[0], vector)[0])


def test_rewrites_for_many_short_rows_keep_nan_infinity_and_large_logits():
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 200, -200, 0, -0.0, 1, -1])
    x = torch.cartesian_prod(odd, odd, odd)

    def function(x):
        first, log_p = x[:, :1], x.log_softmax(1)
        choices = x.maximum(first), x.minimum(first), torch.where(first > 0, x, -torch.inf), first.relu()
        return log_p, log_p.exp(), x.gather(1, (first > 0).long()), x / first, x.sigmoid(), *choices

    torch.testing.assert_close(captured(function, x), function(x), equal_nan=True)


@pytest.mark.parametrize("columns", [12, 11])  # whole rows, and only a part of each
def test_a_graph_networks_gather_and_scatter_with_repeated_indices(columns):
    torch.manual_seed(0)
    nodes, links = nn.Parameter(torch.randn(200, 12)), torch.randint(200, (2, 900))
    nodes.grad = torch.zeros(200, 12)

    def loss(links):
        senders, receivers = (each[:, None].expand(-1, columns) for each in links)
        sums = nodes.tanh().scatter_add(0, receivers, nodes.gather(0, senders).sin())
        return sums.square().sum(), sums.detach()

    found, (total, sums) = captured(loss, links, parameters=[nodes]), loss(links)
    torch.testing.assert_close(found, sums)
    torch.testing.assert_close(nodes.grad, torch.autograd.grad(total, nodes)[0], rtol=1e-4, atol=1e-4)


def test_the_exporter_lists_its_operations_once_and_is_left_as_it_was():
    moved = "torch's exporter has changed. Update or delete its patch in private_apis"
    try:
        library = pkgutil.resolve_name(private_apis.ONNX_EXPORTERS_LIBRARY)
        original = library.get_torchlib_ops
    except (ImportError, AttributeError):
        pytest.fail(moved)
    private_apis._cached_call.cache_clear()
    for function in (torch.sin, torch.cos):
        captured(function, torch.ones(2))
    calls = private_apis._cached_call.cache_info()
    assert calls.misses == 1 <= calls.hits, moved
    with pytest.warns(match="lacks the operation"):
        captured(torch.digamma, torch.ones(2))
    assert library.get_torchlib_ops is original


@pytest.mark.parametrize("name", ["torch.onnx._gone:library", "torch.onnx:gone", "torch:onnx"])
def test_export_works_where_torch_lacks_the_name_that_is_patched(name, monkeypatch):
    monkeypatch.setattr(private_apis, "ONNX_EXPORTERS_LIBRARY", name)
    assert captured(torch.neg, torch.ones(1)) == -1
