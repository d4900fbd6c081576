"""What an agent asks of a distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Backward = Callable[[NDArray[Any], float], NDArray[Any]]
"""From a loss's gradient at the log-probabilities [N] and at each entropy, its gradient at the outputs."""


class Distribution(nn.Module, ABC):
    """Turns a model's `size` outputs a row into an action, in the env's own shape and units.

    N actions are one array or tensor, or a list of them where an action has several leaves.
    """

    size: int
    noise_size: int

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        """[rows, noise_size] of the randomness that `sample` needs, so that it can be drawn ahead."""

    @abstractmethod
    def sample(self, outputs: NDArray[Any], mask: NDArray[Any] | None, noise: NDArray[Any] | None) -> Any:
        """One action for each of the N rows of `outputs`. Without noise, the greedy one."""

    @abstractmethod
    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Any:
        """`sample` without noise, in torch, for export."""

    @abstractmethod
    def score(self, outputs: Tensor, mask: Tensor | None, action: Any) -> tuple[Tensor, Tensor]:
        """The log-probability of `action` and the entropy, each [N]."""

    def score_in_numpy(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, action: Any
    ) -> tuple[NDArray[Any], NDArray[Any], Backward]:
        """`score` for arrays, with a backward pass that also fills this module's own gradients."""
        device = next(self.buffers()).device

        def placed(array: Any) -> Any:
            if isinstance(array, list):
                return [placed(leaf) for leaf in array]
            return None if array is None else torch.from_numpy(array).to(device)

        with torch.enable_grad():
            inputs = placed(outputs).requires_grad_()
            log_prob, entropy = self.score(inputs, placed(mask), placed(action))

        def backward(at_log_prob: NDArray[Any], at_entropy: float) -> NDArray[Any]:
            (log_prob * placed(at_log_prob) + at_entropy * entropy).sum().backward()
            return inputs.grad.numpy()  # type: ignore[no-any-return]

        return log_prob.numpy(force=True), entropy.numpy(force=True), backward
