"""One or several choices, each among its legal values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rlkit.buffers.arrays import namespace
from rlkit.distributions.base import Distribution

# Low enough for a probability of exactly 0, yet finite, so that 0 * log 0 gives no NaN.
_ILLEGAL_LOGIT = -1e20
_MIN_WAIT = 1e-30


class Categorical(Distribution):
    """Part i takes `sizes[i]` values from `start[i]` on. An action has the shape of `sizes`.

    Logits and masks are flat: all the values of one part, then those of the next. With `given`, a mask
    holds the tables of `Conditions`, and the entropy is each part's given the action's earlier ones.
    """

    starts: Tensor
    part_order: Tensor
    part_places: Tensor
    column_order: Tensor

    def __init__(self, sizes: ArrayLike, start: ArrayLike = 0, given: Sequence[Sequence[int]] = ()) -> None:
        super().__init__()
        self.shape = np.shape(sizes)
        counts = np.ravel(sizes).astype(np.int64)
        self.size = self.noise_size = int(counts.sum())
        self._sizes, self._n_parts = counts.tolist(), len(counts)
        self._has_starts = bool(np.any(start))
        self.conditions = Conditions(self._sizes, given) if any(given) else None
        # Parts of one size are worked on together: (their size, their number), in the order of `part_order`.
        self._groups = [(size, self._sizes.count(size)) for size in sorted(set(self._sizes))]
        part_order, column_order = (
            np.argsort(counts, kind="stable"),
            np.argsort(counts.repeat(counts), kind="stable"),
        )
        tables = {"part_order": part_order, "column_order": column_order, "part_places": part_order.argsort()}
        for name, table in (tables | {"starts": np.broadcast_to(start, self.shape).ravel()}).items():
            self.register_buffer(name, torch.tensor(table.astype(np.int64)), persistent=False)

    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        """Gumbel noise: the largest of the logits plus this is a sample."""
        waits = generator.standard_exponential((rows, self.size), np.float32)  # a quarter of gumbel's time
        waits += _MIN_WAIT  # as one may be 0
        return -namespace(waits).log(waits, out=waits)  # type: ignore[no-any-return]

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        return self._best(outputs.clamp(min=_ILLEGAL_LOGIT) + noise, mask)

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._best(outputs.clamp(min=_ILLEGAL_LOGIT), mask)

    def _best(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None or self.conditions is None:
            parts = self._argmax(scores if mask is None else torch.where(mask, scores, -math.inf))
        else:
            # The scores stay the same, so each round settles one more link of every chain.
            parts = torch.zeros_like(scores[:, : self._n_parts]).long()
            for _ in range(self.conditions.depth):
                parts = self._argmax(torch.where(self.conditions(mask, parts), scores, -math.inf))
        return (parts + self.starts if self._has_starts else parts).reshape(-1, *self.shape)

    def _argmax(self, scores: Tensor) -> Tensor:
        """[N, parts]"""
        if self._n_parts == 1:
            return scores.argmax(1, keepdim=True)
        groups = zip(self._grouped(scores), self._groups, strict=True)
        best = [own.reshape(-1, count, size).argmax(2) for own, (size, count) in groups]
        return best[0] if len(best) == 1 else torch.cat(best, 1).index_select(1, self.part_places)

    def _grouped(self, logits: Tensor) -> Sequence[Tensor]:
        if len(self._groups) == 1:
            return [logits]
        return torch.split(
            logits.index_select(1, self.column_order), [size * count for size, count in self._groups], 1
        )

    def _legal(self, mask: Tensor, chosen: Tensor) -> Tensor:
        return self.conditions(mask, chosen) if self.conditions else mask

    def score(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        logits = outputs.float()
        chosen = action.reshape(len(action), self._n_parts)
        chosen = chosen - self.starts if self._has_starts else chosen
        if mask is not None:
            logits = torch.where(self._legal(mask, chosen), logits, _ILLEGAL_LOGIT)
        if len(self._groups) == 1:
            return _score_equal_parts(logits, chosen)
        chosen_groups = chosen.index_select(1, self.part_order).split([count for _, count in self._groups], 1)
        scores = [
            _score_equal_parts(*pair) for pair in zip(self._grouped(logits), chosen_groups, strict=True)
        ]
        log_prob, entropy = torch.stack([torch.stack(pair) for pair in scores]).sum(0)
        return log_prob, entropy


def _score_equal_parts(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For `logits` [N, parts * size] and `chosen` [N, parts]."""
    rows, parts = chosen.shape
    if parts == 1:
        log_p = logits.log_softmax(1)
        taken = log_p.gather(1, chosen)
    else:
        by_part = logits.reshape(rows, parts, -1).log_softmax(2)
        log_p, taken = by_part.flatten(1), by_part.gather(2, chosen[..., None])[..., 0]
    # The entropy's first derivative through the logarithm sums to 0, and a graph takes no second one.
    factor = log_p.detach() if torch.compiler.is_compiling() else log_p
    entropy = -(log_p.exp() * factor.clamp(min=_ILLEGAL_LOGIT)).sum(1)  # a model may give -inf itself
    return taken.clamp(min=_ILLEGAL_LOGIT).sum(1), entropy


class Conditions(nn.Module):
    """Part i's mask is a table with an axis for each part in `given[i]`, and then one for its own values.

    The tables lie flat and side by side. Picking a row of each leaves an ordinary mask.
    """

    strides: Tensor
    part_of: Tensor
    columns: Tensor

    def __init__(self, sizes: Sequence[int], given: Sequence[Sequence[int]]) -> None:
        super().__init__()
        strides, columns, start = np.zeros((len(sizes), len(sizes)), np.int64), [], 0
        for part, parents in enumerate(given):
            shape = [sizes[axis] for axis in (*parents, part)]
            strides[list(parents), part] = [math.prod(shape[i + 1 :]) for i in range(len(parents))]
            columns.append(start + np.arange(sizes[part]))
            start += math.prod(shape)
        part_of = np.repeat(np.arange(len(sizes)), sizes)
        for name, table in (("strides", strides), ("part_of", part_of), ("columns", np.concatenate(columns))):
            self.register_buffer(name, torch.tensor(table), persistent=False)
        depths = [1] * len(sizes)
        for _ in sizes:
            depths = [1 + max((depths[parent] for parent in parents), default=0) for parents in given]
        self.depth = max(depths)
        """The longest chain of parts that each depend on the one before."""

    def forward(self, tables: Tensor, chosen: Tensor) -> Tensor:
        """The mask [N, values] that holds after `chosen` [N, parts], which counts from 0."""
        rows = (chosen[:, :, None] * self.strides).sum(1)
        return tables.gather(1, rows.index_select(1, self.part_of) + self.columns)
