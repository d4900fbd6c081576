"""Every private name of torch and Ray that rlkit uses, and why the public one will not do.

An upgrade may change any of them. tests/test_private_apis.py has a test for each.
"""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., object])

ONNX_EXPORTERS_LIBRARY = "torch.onnx._internal.exporter._registration:onnxscript_apis"
STRICT_TRACING = {
    "skip_nnmodule_hook_guards": False,
    # A graph could not repeat what the function does to Python's objects.
    "side_effect_replay_policy": "error",
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
    "allow_rnn": True,
    # Or onnxruntime would drop an assert on a tensor.
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
}


class AdamTensors(NamedTuple):
    parameters: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    amsgrad_maxima: list[Tensor]
    steps: list[Tensor]


def fused_adam(tensors: AdamTensors, weight_decay: float = 0.0, **options: Any) -> None:
    """One step of Adam, or of AdamW with `weight_decay`. `torch.optim.Adam(fused=True)` ends in the same
    kernel, but on a small model its Python takes longer than the backward pass, and its first step imports
    Dynamo, which takes a second."""
    kernel = torch._fused_adamw_ if weight_decay else torch._fused_adam_
    kernel(*tensors, weight_decay=weight_decay, amsgrad=False, maximize=False, **options)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, with no gradient. torch sends float32 products to its default BLAS instead."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Like the next two, this is one kernel on a GPU where a loop would launch one for each tensor."""
    torch._foreach_copy_(list(targets), list(sources))


def zero_all(tensors: Sequence[Tensor]) -> None:
    torch._foreach_zero_(list(tensors))


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def write_count(tensor: Tensor) -> int:
    """It rises with each change in place. Comparing the values instead would wait for a GPU."""
    return tensor._version


def module_parts(module: nn.Module) -> tuple[list[nn.Module], list[Tensor], list[int]]:
    """Its own children, tensors and forward hooks' ids. The public iterators take several times as long."""
    children = [child for child in module._modules.values() if child is not None]
    tensors = [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]
    return children, tensors, [*module._forward_hooks, *module._forward_pre_hooks]


def has_hooks(module: nn.Module) -> bool:
    """torch has no public way to list hooks, here or in the next two."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def with_cached_graphs_only(function: F) -> F:
    """`function`, which runs a graph that Dynamo already has if its guards hold, and never traces."""
    import torch._dynamo

    cached: F = torch._dynamo.run(function)
    return cached


def strict_tracing() -> AbstractContextManager[object]:
    import torch._dynamo

    patch: AbstractContextManager[object] = torch._dynamo.config.patch(STRICT_TRACING)
    return patch


def stock_decompositions(operations: Sequence[Any]) -> dict[Any, Callable[..., object]]:
    """torch's own ways to write these operations with simpler ones."""
    from torch._decomp import get_decompositions

    return get_decompositions(operations)


class Operation(NamedTuple):
    """What the schema of one of torch's basic operations says."""

    argument_names: list[str]
    changes_an_argument: bool
    may_draw: bool


def operation_of(node: torch.fx.Node) -> Operation | None:
    if not isinstance(target := node.target, torch._ops.OpOverload):
        return None
    names = [argument.name for argument in target._schema.arguments]
    return Operation(names, target._schema.is_mutable, torch.Tag.nondeterministic_seeded in target.tags)


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views. A tracer's fake tensors have no address to compare."""
    return int(tensor.untyped_storage()._cdata)


def caching_onnx_operations() -> AbstractContextManager[object]:
    """In this block, the ONNX exporter builds its list of operations only once. That takes 0.2 s, a third of
    an export. Where a version of torch lacks the name, exports are only slower."""
    try:
        library = pkgutil.resolve_name(ONNX_EXPORTERS_LIBRARY)
        return mock.patch.object(library, "get_torchlib_ops", partial(_cached_call, library.get_torchlib_ops))
    except (ImportError, AttributeError):
        return nullcontext()


def keep_ray_on_loopback(ray: ModuleType) -> None:
    """Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER as it is imported, which the user may have done already."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


@cache
def _cached_call(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)
