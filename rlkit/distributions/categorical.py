"""One or several choices, each among its legal values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rlkit.distributions.base import Backward, Distribution
from rlkit.distributions.conditions import Conditions
from rlkit.errors import NonFiniteError

# Low enough for a probability of exactly 0, yet finite, so that 0 * log 0 gives no NaN.
_ILLEGAL_LOGIT = -1e20


class Categorical(Distribution):
    """Part i takes `sizes[i]` values from `start[i]` on. An action has the shape of `sizes`.

    Logits and masks are flat: all the values of one part, then those of the next. With `given`, a mask
    holds the tables of `Conditions`, and the entropy is each part's given the action's earlier ones.
    """

    starts: Tensor
    part_order: Tensor
    column_order: Tensor

    def __init__(self, sizes: ArrayLike, start: ArrayLike = 0, given: Sequence[Sequence[int]] = ()) -> None:
        super().__init__()
        self.shape = np.shape(sizes)
        counts = np.ravel(sizes).astype(np.int64)
        self.size = self.noise_size = int(counts.sum())
        self._sizes, self._n_parts = counts.tolist(), len(counts)
        self._start = np.broadcast_to(start, self.shape).astype(np.int64).ravel() if np.any(start) else None
        self.conditions = Conditions(self._sizes, given) if any(given) else None
        # Parts of one size are worked on together: (size, their positions, their logits' columns).
        self._groups: list[tuple[int, Any, Any]] = []
        first_columns = np.cumsum(counts) - counts
        for size in np.unique(counts).tolist():
            parts = np.flatnonzero(counts == size)
            self._groups.append((size, parts, (first_columns[parts, None] + np.arange(size)).ravel()))
        # The same as buffers, so that `score` copies nothing to its device.
        self.register_buffer(
            "starts", torch.tensor(0 if self._start is None else self._start), persistent=False
        )
        for name, position in (("part_order", 1), ("column_order", 2)):
            order = np.concatenate([group[position] for group in self._groups])
            self.register_buffer(name, torch.tensor(order), persistent=False)

    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        return generator.gumbel(size=(rows, self.size))

    def sample(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, noise: NDArray[Any] | None
    ) -> NDArray[Any]:
        if not math.isfinite(np.vdot(outputs, outputs)):  # one quick call, for the rare case below
            if not (outputs if mask is None else outputs[mask.astype(bool)]).max() < np.inf:
                raise NonFiniteError("The policy gave a NaN or infinite logit. Check the model's outputs.")
            outputs = np.maximum(outputs, _ILLEGAL_LOGIT)
        scores = outputs if noise is None else outputs + noise
        if mask is None or self.conditions is None:
            action = self._best(scores if mask is None else np.where(mask, scores, -np.inf))
        else:
            # The noise stays the same, so each round settles one more link of every chain.
            action = np.zeros((len(scores), self._n_parts), np.int64)
            for _ in range(self.conditions.depth):
                action = self._best(np.where(self.conditions.in_numpy(mask, action), scores, -np.inf))
        if self._start is not None:
            action += self._start
        return action.reshape(len(action), *self.shape)

    def _best(self, scores: NDArray[Any]) -> NDArray[Any]:
        rows = len(scores)
        if len(self._groups) == 1:
            return scores.reshape(rows, self._n_parts, -1).argmax(2)  # type: ignore[no-any-return]
        action = np.empty((rows, self._n_parts), np.int64)
        for size, parts, columns in self._groups:
            action[:, parts] = scores[:, columns].reshape(rows, -1, size).argmax(2)
        return action

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits = outputs.clamp(min=_ILLEGAL_LOGIT)
        parts = torch.zeros_like(outputs[:, : self._n_parts]).long()
        for _ in range(self.conditions.depth if self.conditions else 1):
            scores = logits if mask is None else torch.where(self._legal(mask, parts), logits, -math.inf)
            parts = torch.stack([part.argmax(1) for part in scores.split(self._sizes, 1)], 1)
        return (parts + self.starts).reshape(-1, *self.shape)

    def _legal(self, mask: Tensor, chosen: Tensor) -> Tensor:
        return self.conditions(mask, chosen) if self.conditions else mask

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        logits = outputs.float().clamp(min=_ILLEGAL_LOGIT)  # a model may rule out actions itself, with -inf
        chosen = action.reshape(len(action), self._n_parts) - self.starts
        if mask is not None:
            logits = torch.where(self._legal(mask, chosen), logits, _ILLEGAL_LOGIT)
        if len(self._groups) == 1:
            return _score_equal_parts(logits, chosen)
        logit_groups = logits.index_select(1, self.column_order).split([len(c) for *_, c in self._groups], 1)
        chosen_groups = chosen.index_select(1, self.part_order).split([len(p) for _, p, _ in self._groups], 1)
        log_probs, entropies = zip(*map(_score_equal_parts, logit_groups, chosen_groups), strict=True)
        return torch.stack(log_probs).sum(0), torch.stack(entropies).sum(0)

    def score_in_numpy(
        self, outputs: NDArray[Any], mask: NDArray[Any] | None, action: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], Backward]:
        chosen = action.reshape(len(action), self._n_parts)
        if self._start is not None:
            chosen = chosen - self._start
        if self.conditions and mask is not None:
            mask = self.conditions.in_numpy(mask, chosen)
        logits = np.maximum(outputs if mask is None else np.where(mask, outputs, -np.inf), _ILLEGAL_LOGIT)
        if len(self._groups) == 1:
            return _score_equal_parts_in_numpy(logits, chosen)
        log_probs, entropies, backwards = zip(
            *(
                _score_equal_parts_in_numpy(logits[:, cols], chosen[:, parts])
                for _, parts, cols in self._groups
            ),
            strict=True,
        )

        def backward(at_log_prob: NDArray[Any], at_entropy: float) -> NDArray[Any]:
            grad = np.empty_like(outputs)
            for (_, _, columns), group_backward in zip(self._groups, backwards, strict=True):
                grad[:, columns] = group_backward(at_log_prob, at_entropy)
            return grad

        return np.sum(log_probs, 0), np.sum(entropies, 0), backward


def _score_equal_parts(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For `logits` [N, parts * size] and `chosen` [N, parts]."""
    rows, parts = chosen.shape
    # With the rows last, the softmax vectorises over them: ten times faster for a few actions.
    logits = logits.t().reshape(parts, -1, rows).contiguous()
    log_p = logits.log_softmax(1)
    log_prob = log_p.gather(1, chosen.t().unsqueeze(1)).sum((0, 1))
    return log_prob, -(logits.softmax(1) * log_p).sum((0, 1))


def _score_equal_parts_in_numpy(
    logits: NDArray[Any], chosen: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], Backward]:
    rows, parts = chosen.shape
    log_p = logits.T.copy().reshape(parts, -1, rows)
    log_p -= log_p.max(1, keepdims=True)
    p = np.exp(log_p)
    total = p.sum(1, keepdims=True)
    p /= total
    log_p -= np.log(total)
    is_chosen = np.arange(log_p.shape[1])[:, None] == chosen.T[:, None]
    neg_entropy = (p * log_p).sum(1, keepdims=True)

    def backward(at_log_prob: NDArray[Any], at_entropy: float) -> NDArray[Any]:
        # d log p(a) / dz = [a] - p, and d entropy / dz = -p (log p + entropy).
        grad: NDArray[Any] = is_chosen * at_log_prob - p * (at_log_prob + at_entropy * (log_p - neg_entropy))
        return grad.reshape(-1, rows).T

    return (log_p * is_chosen).sum((0, 1)), -neg_entropy.sum((0, 1)), backward
