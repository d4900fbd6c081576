"""Adam with gradient clipping, in one fused call."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.buffers import require_memory
from rlkit.errors import UsageError
from rlkit.system import ranks


class ClippedAdam:
    """The same steps as `clip_grad_norm_` and then `torch.optim.Adam`.

    For a small model those cost more than the backward pass, and a second of imports. This keeps
    all gradients in one flat tensor, and skips a step whose gradient is not finite.
    """

    def __init__(self, module: nn.Module, max_grad_norm: float, eps: float = 1e-5) -> None:
        self._module, self._max_grad_norm = module, max_grad_norm
        self._constants = {"beta1": 0.9, "beta2": 0.999, "eps": eps, "weight_decay": 0.0}
        self._state: dict[str, Tensor] = {"step": torch.zeros((), dtype=torch.float32)}
        self._layout: list[tuple[str, int, tuple[int, ...]]] = []

    def prepare(self) -> bool:
        """Call before a run of steps. It follows parameters that have moved or been frozen, and says so."""
        named = [(name, p) for name, p in self._module.named_parameters() if p.requires_grad]
        layout = [(name, p.data_ptr(), p.stride()) for name, p in named]
        if not named or any(p.dtype != torch.float32 for _, p in named):
            raise UsageError("The agent needs weights that learn, and they must all be float32.")
        if is_new := layout != self._layout:
            self._allocate(named)
            self._layout = layout
        self.parameters: list[Tensor] = [parameter for _, parameter in named]
        for parameter, grad in zip(self.parameters, self._grads, strict=True):
            parameter.grad = grad
        return is_new

    def zero_grad(self) -> None:
        self.flat_grad.zero_()

    def step(self, lr: float, rows: int = 1) -> Any:
        """Descend the gradients, and give their norm before clipping (a tensor, on CUDA).

        With several ranks they are first averaged, each rank's weighted by the `rows` behind it.
        """
        ranks.average(self._grad_and_weight, rows)
        grad, step = self.flat_grad, self._state["step"]
        norm: Any
        options: dict[str, Any] = {"lr": lr, **self._constants}
        # Not every torch's MPS kernel heeds the options below.
        if grad.is_cpu or grad.is_mps:
            norm = math.sqrt(grad.dot(grad))
            if not math.isfinite(norm):
                return norm
            if norm > self._max_grad_norm:
                grad *= self._max_grad_norm / norm
            step += 1
        else:
            # The kernel clips and skips, so that the host need not wait for the norm.
            norm = torch.linalg.vector_norm(grad)
            is_finite = norm.isfinite().float()
            options |= {"grad_scale": (norm / self._max_grad_norm).clamp_(min=1), "found_inf": 1 - is_finite}
            step += is_finite
        steps = [step] * len(self._grads)
        tensors: Any = self.parameters, self._grads, self._means, self._squares, [], steps
        with torch.no_grad():
            torch._fused_adam_(*tensors, amsgrad=False, maximize=False, **options)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """`step`, and each parameter's moments as `mean.NAME` and `square.NAME`."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._state = {key: tensor.clone() for key, tensor in state.items()}
        self._layout = []  # so that `prepare` puts them where the parameters are

    def _allocate(self, named: list[tuple[str, nn.Parameter]]) -> None:
        device, sizes = named[0][1].device, [p.numel() for _, p in named]
        new = (p.nbytes for name, p in named if f"mean.{name}" not in self._state or not p.is_cpu)
        needs = {"gradients": 4 * sum(sizes), "Adam's moments": 2 * sum(new)}
        require_memory("the optimiser", needs, "Use smaller layers: {:.0%} would fit.".format, device=device)
        self._grad_and_weight = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=device)
        self.flat_grad = self._grad_and_weight[:-1]
        self._state["step"] = self._state["step"].to(device)
        # The fused kernel needs gradients and moments laid out in memory as their parameter is.
        pieces = zip(self.flat_grad.split(sizes), named, strict=True)
        self._grads = [piece.as_strided(p.shape, p.stride()) for piece, (_, p) in pieces]
        self._means, self._squares = (
            [self._moment(f"{kind}.{name}", p) for name, p in named] for kind in ("mean", "square")
        )

    def _moment(self, key: str, parameter: Tensor) -> Tensor:
        moment = torch.zeros_like(parameter)
        if key in self._state and self._state[key].shape == moment.shape:
            moment.copy_(self._state[key])
        self._state[key] = moment
        return moment
