"""The gradient of PPO's loss on one minibatch: by autograd, or by hand where that is faster."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.agents import ActorCriticAgent
from rlkit.agents.numpy_agent import NumpyAgent
from rlkit.algos import losses
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.rows import Rows
from rlkit.buffers import Array
from rlkit.system.cuda_graphs import CudaGraphs

Gradient = Callable[[Any], Tensor]
"""Leaves the gradient for these rows in the parameters' `grad`, and gives four figures for each row:
log-ratio, advantage, value error and entropy."""


class ByAutograd:
    """For any agent."""

    def __init__(self, agent: ActorCriticAgent, optimizer: ClippedAdam, compile: bool) -> None:
        self._agent, self._optimizer = agent, optimizer
        # A sequence is cut up anew at each episode's start, which would be compiled again every time.
        self._loss: Any = torch.compile(_loss, dynamic=False) if compile and not agent.state_size else _loss
        self._graphs = CudaGraphs()

    def for_batch(self, rows: Rows, targets: Sequence[Tensor], coefficients: Sequence[float]) -> Gradient:
        placed = rows.place(np.array(coefficients, np.float32))
        run = (
            self._graphs.wrap(self._backward, self._agent) if self._agent.uses_cuda_graphs else self._backward
        )

        def gradient(picked: Any) -> Tensor:
            padded, weight, counted, past = rows.padded(picked)
            fixed = [rows.pick(column, padded) for column in targets]
            return run(placed, weight, (*rows.take(padded), past), *fixed)[:, counted]

        return gradient

    def _backward(self, *args: Any) -> Tensor:
        self._optimizer.zero_grad()
        loss, figures = self._loss(self._agent, *args)
        loss.backward()
        return figures  # type: ignore[no-any-return]


def _loss(
    agent: ActorCriticAgent,
    coefficients: Tensor,
    weight: Tensor,
    inputs: tuple[Any, ...],
    old_log_prob: Tensor,
    advantage: Tensor,
    target: Tensor,
) -> tuple[Tensor, Tensor]:
    clip_range, value_coef, entropy_coef = coefficients.unbind()
    log_prob, entropy, value = agent.score(*inputs)
    log_ratio, error = torch.where(weight > 0, log_prob - old_log_prob, 0), value - target
    policy_loss = losses.clipped_policy_loss(log_ratio, advantage, clip_range)
    loss = policy_loss + value_coef * error.square() - entropy_coef * entropy
    return (weight * loss).sum(), torch.stack([log_ratio, advantage, error, entropy]).detach()


class ByHand:
    """The same gradient, through the agent's numpy twin."""

    def __init__(self, twin: NumpyAgent, optimizer: ClippedAdam) -> None:
        self._twin, self._optimizer = twin, optimizer

    def for_batch(self, rows: Rows, targets: Sequence[Array], coefficients: Sequence[float]) -> Gradient:
        fixed, (clip_range, value_coef, entropy_coef) = np.array(targets), coefficients

        def gradient(picked: Array) -> Tensor:
            old_log_prob, advantage, target = fixed.take(picked, 1)
            log_prob, entropy, value = self._twin.score(*rows.take(picked))
            log_ratio, error, weight = log_prob - old_log_prob, value - target, 1 / len(picked)
            at_log_prob = weight * losses.clipped_policy_gradient(log_ratio, advantage, clip_range)
            self._optimizer.zero_grad()
            self._twin.backward(at_log_prob, -weight * entropy_coef, 2 * weight * value_coef * error)
            return torch.from_numpy(np.array([log_ratio, advantage, error, entropy]))

        return gradient


def in_microbatches(gradient: Gradient, rows: Rows, optimizer: ClippedAdam) -> Gradient:
    """The same gradient, summed over parts of the minibatch where it is too large to take at once."""

    def summed(picked: Any) -> Tensor:
        if len(parts := rows.microbatches(picked)) == 1:
            return gradient(picked)
        total, figures = torch.zeros_like(optimizer.flat_grad), []
        for part in parts:
            figures.append(gradient(part))
            total.add_(optimizer.flat_grad, alpha=rows.steps_in(part) / rows.steps_in(picked))
        optimizer.flat_grad.copy_(total)
        return torch.cat(figures, 1)

    return summed
