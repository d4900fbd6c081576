"""Gradient clipping and then Adam in one fused call, or an optimiser of the user's."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlkit import distributed, private_apis
from rlkit.buffers import require_memory
from rlkit.errors import UsageError

NamedWeights = Callable[[], Iterable[tuple[str, nn.Parameter]]]
"""Such as a module's `named_parameters`. It is asked at each update, as layers may have been swapped."""
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class Optimizer:
    """The same steps as `clip_grad_norm_` and then `torch.optim.Adam`, or what `make` gives.

    For a small model those cost more than the backward pass, and a second of imports. This keeps
    all gradients in one flat tensor, and skips a step whose gradient is not finite.
    """

    def __init__(
        self,
        weights: NamedWeights,
        max_grad_norm: float,
        eps: float = 1e-5,
        make: MakeOptimizer | None = None,
    ) -> None:
        self._weights, self._max_grad_norm = weights, max_grad_norm
        self._constants = {"beta1": 0.9, "beta2": 0.999, "eps": eps, "weight_decay": 0.0}
        self._state: dict[str, Tensor] = {"step": torch.zeros((), dtype=torch.float32)}
        self._layout: list[tuple[str, int, tuple[int, ...]]] = []
        self._users = make([p for _, p in weights()]) if callable(make) else make
        if make is not None and not (callable(make) and isinstance(self._users, torch.optim.Optimizer)):
            raise UsageError(
                "optimizer must be a function such as `lambda parameters: torch.optim.AdamW(parameters)`, "
                f"not {make!r}"
            )
        self._first_lrs = [float(group["lr"]) for group in self._users.param_groups] if self._users else []
        self._known = {parameter for _, parameter in weights()}

    @property
    def own_lr(self) -> float:
        """That of the user's optimiser. Groups with other rates keep their proportion to it."""
        return max(self._first_lrs)

    def prepare(self) -> None:
        """Call before a run of steps. It follows parameters that have moved, or been frozen or swapped."""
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

    def step(self, lr: float, rows: int = 1) -> Any:
        """Descend the gradients, and give their norm before clipping (a tensor, on CUDA).

        With several ranks they are first averaged, each rank's weighted by the `rows` behind it.
        """
        distributed.all_reduce_mean(self._grad_and_weight, rows)
        grad, step = self.flat_grad, self._state["step"]
        norm: Any
        options: dict[str, Any] = {"lr": lr, **self._constants}
        # Not every torch's MPS kernel heeds the options below.
        if self._users or grad.is_cpu or grad.is_mps:
            norm = math.sqrt(grad.dot(grad))
            if not math.isfinite(norm):
                return norm
            if norm > self._max_grad_norm:
                scaled = grad if self._on_cpu is None else self._on_cpu[0]
                scaled *= self._max_grad_norm / norm
            if self._users:
                for group, first in zip(self._users.param_groups, self._first_lrs, strict=True):
                    group["lr"] = lr * first / self.own_lr if self.own_lr else lr
                self._users.step()
                return norm
            count = step if self._on_cpu is None else self._on_cpu[1]
            count += 1
        else:
            # The kernel clips and skips, so that the host need not wait for the norm.
            norm = torch.linalg.vector_norm(grad)
            is_finite = norm.isfinite().float()
            options |= {"grad_scale": (norm / self._max_grad_norm).clamp_(min=1), "found_inf": 1 - is_finite}
            step += is_finite
        private_apis.fused_adam(self._tensors, **options)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """`step`, and each parameter's moments as `mean.NAME` and `square.NAME`; or the user's own."""
        return {type(self._users).__name__: self._users.state_dict()} if self._users else dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ours = type(self._users).__name__ if self._users else "step"
        if ours not in state:
            theirs = "rlkit's own Adam" if "step" in state else next(iter(state))
            raise UsageError(f"This run was trained with {theirs}. Give the algo the same optimizer=.")
        if self._users:
            self._users.load_state_dict(state[ours])
        else:
            self._state = {key: tensor.clone() for key, tensor in state.items()}
            self._layout = []  # so that `prepare` puts them where the parameters are

    def _named_parameters(self) -> list[tuple[str, Any]]:
        named = list(self._weights())
        if not self._users:
            return named
        if new := [parameter for _, parameter in named if parameter not in self._known]:
            self._users.param_groups[0]["params"] += new
            self._known.update(new)
        every = [parameter for group in self._users.param_groups for parameter in group["params"]]
        for parameter in every:
            if not parameter.requires_grad:
                parameter.grad = None  # or momentum and weight decay would go on moving it
        return [(str(number), parameter) for number, parameter in enumerate(every)]

    def _allocate(self, named: list[tuple[str, nn.Parameter]]) -> None:
        device, sizes = named[0][1].device, [p.numel() for _, p in named]
        new = (p.nbytes for name, p in named if f"mean.{name}" not in self._state or not p.is_cpu)
        needs = {"gradients": 4 * sum(sizes), "Adam's moments": 2 * sum(new)}
        require_memory("the optimiser", needs, "Use smaller layers: {:.0%} would fit.".format, device=device)
        self._grad_and_weight = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=device)
        self.flat_grad = self._grad_and_weight[:-1]
        step = self._state["step"] = self._state["step"].to(device)
        # numpy's arithmetic on them takes a third of the time.
        self._on_cpu = (self.flat_grad.numpy(), step.numpy()) if step.is_cpu else None
        # The fused kernel needs gradients and moments laid out in memory as their parameter is.
        pieces = zip(self.flat_grad.split(sizes), named, strict=True)
        self._grads = [piece.as_strided(p.shape, p.stride()) for piece, (_, p) in pieces]
        if not self._users:
            means, squares = (
                [self._moment(f"{kind}.{name}", p) for name, p in named] for kind in ("mean", "square")
            )
            weights, steps = [p.detach() for _, p in named], [step] * len(named)
            self._tensors = private_apis.AdamTensors(weights, self._grads, means, squares, [], steps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _layout=[])  # a copy's views no longer share their memory

    def _moment(self, key: str, parameter: Tensor) -> Tensor:
        moment = torch.zeros_like(parameter)
        if key in self._state and self._state[key].shape == moment.shape:
            moment.copy_(self._state[key])
        self._state[key] = moment
        return moment
