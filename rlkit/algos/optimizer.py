"""Gradient clipping followed by fused Adam, or by the user's optimiser."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlkit import distributed, private_apis
from rlkit.buffers import require_memory
from rlkit.errors import UsageError

NamedWeights = Callable[[], Iterable[tuple[str, nn.Parameter]]]
"""A function such as `module.named_parameters`. It is called at each update, because layers may change."""
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

# Decay would pull these towards a spread or a temperature of 1, which is no simpler than any other.
_NEVER_DECAYED = "log_std", "temperature"


class Optimizer:
    """Equivalent to `clip_grad_norm_` followed by `torch.optim.AdamW`, or by the optimiser from `make`.

    For a small model, torch's versions cost more than the backward pass, plus a second of imports. This class
    keeps all gradients in one flat tensor, and skips a step whose gradient is not finite.
    """

    def __init__(
        self,
        weights: NamedWeights,
        max_grad_norm: float,
        eps: float = 1e-5,
        make: MakeOptimizer | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        if weight_decay and make is not None:
            raise UsageError(
                "weight_decay is a setting of rlkit's own Adam. With optimizer=, give it to your optimiser."
            )
        self._weight_decay = weight_decay
        self._weights, self._max_grad_norm = weights, max_grad_norm
        self._constants = {"beta1": 0.9, "beta2": 0.999, "eps": eps}
        self._state: dict[str, Tensor] = {"step": torch.zeros((), dtype=torch.float32)}
        self._layout: list[tuple[str, int, tuple[int, ...]]] = []
        self._custom = make([p for _, p in weights()]) if callable(make) else make
        if make is not None and not (callable(make) and isinstance(self._custom, torch.optim.Optimizer)):
            raise UsageError(
                "optimizer must be a function such as `lambda parameters: torch.optim.AdamW(parameters)`, "
                f"not {make!r}"
            )
        self._initial_lrs = (
            [float(group["lr"]) for group in self._custom.param_groups] if self._custom else []
        )
        self._known = {parameter for _, parameter in weights()}

    @property
    def own_lr(self) -> float:
        """The largest initial learning rate of the user's optimiser. Other groups keep their ratio to it."""
        return max(self._initial_lrs)

    def prepare(self) -> None:
        """Call before a series of steps. Picks up parameters that have been moved, frozen or replaced."""
        named = [(name, p) for name, p in self._named_parameters() if p.requires_grad]
        layout = [(name, p.data_ptr(), p.stride()) for name, p in named]
        if layout != self._layout or not named:
            if not named or any(p.dtype != torch.float32 for _, p in named):
                raise UsageError("The agent needs weights that learn, and they must all be float32.")
            self._allocate(named)
            self._layout = layout
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        for parameter, grad in zip(self.parameters, self._grads, strict=True):
            if parameter.grad is not grad:
                parameter.grad = grad

    def step(self, lr: float, n_samples: int = 1) -> Any:
        """Takes a step, and returns the gradient norm before clipping (a tensor on CUDA).

        In distributed training the gradients are first averaged, weighted by each rank's `n_samples`.
        """
        distributed.all_reduce_mean(self._grad_and_weight, n_samples)
        grad, step = self.flat_grad, self._state["step"]
        norm: Any
        options: dict[str, float | Tensor] = {"lr": lr, **self._constants}
        # In some torch versions, the MPS kernel ignores `grad_scale` and `found_inf`.
        if self._custom or grad.is_cpu or grad.is_mps:
            norm = math.sqrt(grad.dot(grad))
            if not math.isfinite(norm):
                return norm
            if norm > self._max_grad_norm:
                scaled = grad if self._numpy_views is None else self._numpy_views[0]
                scaled *= self._max_grad_norm / norm
            if self._custom:
                for group, initial_lr in zip(self._custom.param_groups, self._initial_lrs, strict=True):
                    group["lr"] = lr * initial_lr / self.own_lr if self.own_lr else lr
                self._custom.step()
                return norm
            count = step if self._numpy_views is None else self._numpy_views[1]
            count += 1
        else:
            # The kernel clips and skips, so that the host need not wait for the norm.
            norm = torch.linalg.vector_norm(grad)
            is_finite = norm.isfinite().float()
            options |= {"grad_scale": (norm / self._max_grad_norm).clamp_(min=1), "found_inf": 1 - is_finite}
            step += is_finite
        for weight_decay, tensors in self._groups.items():
            private_apis.fused_adam(tensors, weight_decay, **options)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Returns `step` and Adam's moments (`mean.NAME`, `square.NAME`), or the user's optimiser's state."""
        return {type(self._custom).__name__: self._custom.state_dict()} if self._custom else dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        expected_key = type(self._custom).__name__ if self._custom else "step"
        if expected_key not in state:
            saved_with = "rlkit's own Adam" if "step" in state else next(iter(state))
            raise UsageError(f"This run was trained with {saved_with}. Give the algo the same optimizer=.")
        if self._custom:
            self._custom.load_state_dict(state[expected_key])
        else:
            self._state = {key: tensor.clone() for key, tensor in state.items()}
            self._layout = []  # `prepare` then moves the state to the parameters' device

    def _named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        named = list(self._weights())
        if not self._custom:
            return named
        if new := [parameter for _, parameter in named if parameter not in self._known]:
            self._custom.param_groups[0]["params"] += new
            self._known.update(new)
        parameters = [parameter for group in self._custom.param_groups for parameter in group["params"]]
        for parameter in parameters:
            if not parameter.requires_grad:
                parameter.grad = None  # otherwise momentum and weight decay would keep moving it
        return [(str(number), parameter) for number, parameter in enumerate(parameters)]

    def _allocate(self, named: list[tuple[str, nn.Parameter]]) -> None:
        device, sizes = named[0][1].device, [p.numel() for _, p in named]
        new = (p.nbytes for name, p in named if f"mean.{name}" not in self._state or not p.is_cpu)
        needs = {"gradients": 4 * sum(sizes), "Adam's moments": 2 * sum(new)}
        require_memory("the optimiser", needs, "Use smaller layers: {:.0%} would fit.".format, device=device)
        self._grad_and_weight = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=device)
        self.flat_grad = self._grad_and_weight[:-1]
        step = self._state["step"] = self._state["step"].to(device)
        # On the CPU, arithmetic on numpy views takes a third of the time.
        self._numpy_views = (self.flat_grad.numpy(), step.numpy()) if step.is_cpu else None
        # The fused kernel needs gradients and moments to have the same strides as their parameter.
        chunks = zip(self.flat_grad.split(sizes), named, strict=True)
        self._grads = [chunk.as_strided(p.shape, p.stride()) for chunk, (_, p) in chunks]
        if not self._custom:
            decays = [0.0 if name.endswith(_NEVER_DECAYED) else self._weight_decay for name, _ in named]
            self._groups = {decay: private_apis.AdamTensors([], [], [], [], [], []) for decay in decays}
            for (name, parameter), grad, decay in zip(named, self._grads, decays, strict=True):
                group = self._groups[decay]
                group.parameters.append(parameter.detach())
                group.gradients.append(grad)
                group.means.append(self._moment(f"mean.{name}", parameter))
                group.squares.append(self._moment(f"square.{name}", parameter))
                group.steps.append(step)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _layout=[])  # a copy's views no longer share their memory

    def _moment(self, key: str, parameter: Tensor) -> Tensor:
        moment = torch.zeros_like(parameter)
        if key in self._state and self._state[key].shape == moment.shape:
            moment.copy_(self._state[key])
        self._state[key] = moment
        return moment
