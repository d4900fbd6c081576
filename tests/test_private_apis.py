"""A failure here means that an upgrade has changed a private name. Mend it in rlkit/private_apis.py."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from rlkit import private_apis


def test_fused_adam_moves_each_weight_by_the_learning_rate_at_first():
    weight, gradient = torch.ones(2), torch.tensor([3.0, -0.5])
    moments = [torch.zeros(2)], [torch.zeros(2)]
    tensors = private_apis.AdamTensors([weight], [gradient], *moments, [], [torch.ones(())])
    private_apis.fused_adam(tensors, lr=0.1, beta1=0.9, beta2=0.999, eps=0.0, weight_decay=0.0)
    assert weight.tolist() == pytest.approx([0.9, 1.1])


def test_fused_adam_decays_a_weight_apart_from_its_gradient():
    weight, moments = torch.ones(1), ([torch.zeros(1)], [torch.zeros(1)])
    tensors = private_apis.AdamTensors([weight], [torch.ones(1)], *moments, [], [torch.ones(())])
    private_apis.fused_adam(tensors, lr=0.1, beta1=0.9, beta2=0.999, eps=0.0, weight_decay=2.0)
    assert weight.item() == pytest.approx(1 - 0.2 - 0.1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_linear():
    x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0], [5.0, 6.0]])
    assert private_apis.onednn_linear(x, weight, torch.ones(2)).tolist() == [[12, 18]]


def test_operations_on_lists_of_tensors():
    tensors = [torch.zeros(1), torch.zeros(1)]
    private_apis.copy_all(tensors, [torch.tensor([2.0]), torch.tensor([4.0])])
    private_apis.lerp_all(tensors, [torch.tensor([6.0]), torch.tensor([0.0])], 0.25)
    assert [each.item() for each in tensors] == [3, 3]
    private_apis.zero_all(tensors)
    assert [each.item() for each in tensors] == [0, 0]


def test_write_count_sees_a_write_through_a_view():
    tensor = torch.zeros(2)
    before = private_apis.write_count(tensor)
    tensor[0].fill_(1)
    assert private_apis.write_count(tensor) > before


def test_module_parts():
    module = nn.BatchNorm1d(1)
    module.child = nn.Identity()
    hook = module.register_forward_hook(print)
    children, tensors, hooks = private_apis.module_parts(module)
    assert (children, len(tensors), hooks) == ([module.child], 5, [hook.id])


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_on_a_module_are_seen(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert private_apis.has_hooks(module)
    assert not private_apis.has_hooks(module)


@pytest.mark.parametrize("kind", ["hook", "post_accumulate_grad_hook"])
def test_hooks_on_a_gradient_are_seen(kind):
    weight = torch.zeros(1, requires_grad=True)
    with getattr(weight, f"register_{kind}")(print):
        assert private_apis.has_gradient_hooks(weight)
    assert not private_apis.has_gradient_hooks(weight)


def test_hooks_on_all_modules_are_seen():
    with nn.modules.module.register_module_forward_hook(print):
        assert private_apis.has_global_hooks()
    assert not private_apis.has_global_hooks()


def test_cached_graphs_run_and_no_new_one_is_traced():
    def double(x):
        return 2 * x

    torch.compile(double, backend=lambda *_: lambda x: [x + 100], dynamic=False)(torch.ones(1))
    cached = private_apis.with_cached_graphs_only(double)
    assert (cached(torch.ones(1)).tolist(), cached(torch.ones(2)).tolist()) == ([101], [2, 2])


def test_strict_tracing_refuses_a_side_effect():
    calls = []
    counting = torch.compile(lambda x: calls.append(1) or x + 1, backend="eager", fullgraph=True)
    with private_apis.strict_tracing(), pytest.raises(Exception, match="side effect"):
        counting(torch.ones(1))


def test_stock_decompositions():
    (logaddexp, *_) = private_apis.stock_decompositions([torch.ops.aten.logaddexp.default]).values()
    assert logaddexp(torch.tensor(200.0), torch.tensor(0.0)) == 200


def test_schemas_and_storages_in_a_traced_graph():
    graph = make_fx(lambda x: x.view(1, 2).add_(torch.rand(2)), tracing_mode="fake")(torch.ones(2)).graph
    given, view, rand, add, _ = graph.nodes
    assert private_apis.operation_of(given) is None
    assert private_apis.operation_of(rand).may_draw
    assert private_apis.operation_of(add) == (["self", "other", "alpha"], True, False)
    ids = [private_apis.storage_id(node.meta["val"]) for node in (given, view, rand)]
    assert ids[0] == ids[1] != ids[2]


def test_the_onnx_exporter_lists_its_operations_once():
    library = pkgutil.resolve_name(private_apis.ONNX_EXPORTERS_LIBRARY)
    with private_apis.caching_onnx_operations():
        assert library.get_torchlib_ops() is library.get_torchlib_ops()


def test_ray_still_chooses_its_address_by_this_constant():
    services = pytest.importorskip("ray._private.services")
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)


def test_no_other_file_names_a_private_part_of_these_libraries():
    private = re.compile(r"\b(torch|ray|optuna|nn)(\.\w+)*\._[a-z]")
    files = Path(private_apis.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["private_apis.py"]
