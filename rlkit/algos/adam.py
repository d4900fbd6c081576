"""Adam with gradient clipping, in one fused call."""

import torch
from torch import Tensor, nn


class ClippedAdam:
    """The same steps as `clip_grad_norm_` followed by `torch.optim.Adam`.

    For a small model those two cost as much as the backward pass, and a second of imports. This
    also follows the module to another device, and skips a step whose gradient is not finite.
    """

    def __init__(self, module: nn.Module, max_grad_norm: float, eps: float = 1e-5) -> None:
        self._module, self._max_grad_norm, self._eps = module, max_grad_norm, eps
        self.state: dict[str, dict[str, Tensor]] = {}
        """By parameter name: the two moments, and the number of steps."""
        self._slots: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def prepare(self) -> None:
        """Call before a run of steps. It notices parameters that were moved, frozen or thawed."""
        self._slots = []
        for name, parameter in self._module.named_parameters():
            if parameter.requires_grad:
                old = self.state.get(name, {})
                # The fused kernel needs each moment laid out in memory as its parameter is.
                state = {key: torch.zeros_like(parameter) for key in ("mean", "square")}
                state["step"] = torch.zeros((), device=parameter.device)
                for key, value in old.items():
                    state[key].copy_(value)
                self.state[name] = state
                self._slots.append((parameter, state["mean"], state["square"], state["step"]))

    def step(self, loss: Tensor, lr: float) -> Tensor:
        """Descend on `loss`, and give the gradient's norm before clipping."""
        for parameter, *_ in self._slots:
            parameter.grad = None
        loss.backward()
        used = [(p, p.grad, *state) for p, *state in self._slots if p.grad is not None]
        parameters, grads, means, squares, steps = map(list, zip(*used, strict=True))
        with torch.no_grad():
            norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
            torch._foreach_add_(steps, 1)
            torch._fused_adam_(
                *(parameters, grads, means, squares, [], steps),
                **{"lr": lr, "beta1": 0.9, "beta2": 0.999, "eps": self._eps, "weight_decay": 0.0},
                amsgrad=False,
                maximize=False,
                grad_scale=(norm / self._max_grad_norm).clamp_(min=1),
                found_inf=(norm * 0 != 0).float(),
            )
        return norm
