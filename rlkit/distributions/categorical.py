"""A categorical distribution over one or more choices, with action masks that may depend on other choices."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlkit.buffers.arrays import Array, namespace
from rlkit.distributions.base import Distribution

# Low enough for a probability of exactly 0, yet finite, so that 0 * log 0 gives no NaN.
_ILLEGAL_LOGIT = -1e20
# Added to exponential noise, which can be exactly 0, before taking its logarithm.
_MIN_EXPONENTIAL = 1e-30


class Categorical(Distribution):
    """An action has the shape of `sizes`. Its part i is one of `sizes[i]` values, counted from `start[i]`.

    Logits and masks are flat: all the values of one part, then those of the next. With `given`, a mask holds
    the tables of `Conditions`, and each part's entropy is conditional on the action's earlier parts.
    """

    starts: Tensor
    part_order: Tensor
    part_places: Tensor
    column_order: Tensor
    column_places: Tensor

    def __init__(self, sizes: ArrayLike, start: ArrayLike = 0, given: Sequence[Sequence[int]] = ()) -> None:
        super().__init__()
        self.shape = np.shape(sizes)
        counts = np.ravel(sizes).astype(np.int64)
        self.size = self.noise_size = int(counts.sum())
        self._sizes, self._n_parts = counts.tolist(), len(counts)
        self._has_starts = bool(np.any(start))
        self.conditions = Conditions(self._sizes, given) if any(given) else None
        # Parts of equal size are processed together. Each group is (size, count), ordered as `part_order`.
        self._groups = [(size, self._sizes.count(size)) for size in sorted(set(self._sizes))]
        part_order, column_order = (
            np.argsort(counts, kind="stable"),
            np.argsort(counts.repeat(counts), kind="stable"),
        )
        tables = {"part_order": part_order, "column_order": column_order, "part_places": part_order.argsort()}
        tables["column_places"] = column_order.argsort()
        for name, table in (tables | {"starts": np.broadcast_to(start, self.shape).ravel()}).items():
            self.register_buffer(name, torch.tensor(table.astype(np.int64)), persistent=False)

    def noise(self, generator: np.random.Generator, rows: int) -> Array:
        """Draws Gumbel noise. The argmax of the logits plus this noise is a sample."""
        samples = generator.standard_exponential((rows, self.size), np.float32)  # 4x faster than gumbel
        samples += _MIN_EXPONENTIAL
        return -namespace(samples).log(samples, out=samples)  # type: ignore[no-any-return]

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        return self._best(outputs.clamp(min=_ILLEGAL_LOGIT) + noise, mask)

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._best(outputs.clamp(min=_ILLEGAL_LOGIT), mask)

    def probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Flat, like the logits. A part with a conditional mask is conditional on the greedy action."""
        logits = outputs.float().clamp(min=_ILLEGAL_LOGIT)
        if mask is not None:
            if self.conditions:
                mask = self.conditions(mask, self._best_parts(logits, mask))
            logits = torch.where(mask, logits, -math.inf)
        # One part needs no reshaping, which would fix the number of candidates in an exported graph.
        by_group = [
            group.softmax(1) if count == 1 else group.reshape(-1, count, size).softmax(2).flatten(1)
            for group, (size, count) in zip(self._grouped(logits), self._groups, strict=True)
        ]
        flat = (
            by_group[0] if len(by_group) == 1 else torch.cat(by_group, 1).index_select(1, self.column_places)
        )
        return flat if mask is None else flat * mask  # exactly 0 in onnxruntime too

    def _best(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        parts = self._best_parts(scores, mask)
        return (parts + self.starts if self._has_starts else parts).reshape(-1, *self.shape)

    def _best_parts(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the best legal value of each part, counted from 0: [N, parts]."""
        if mask is None or self.conditions is None:
            parts = self._argmax(scores if mask is None else torch.where(mask, scores, -math.inf))
        else:
            # The scores are fixed, so each pass settles one more part in every chain of dependencies.
            parts = torch.zeros_like(scores[:, : self._n_parts]).long()
            for _ in range(self.conditions.depth):
                parts = self._argmax(torch.where(self.conditions(mask, parts), scores, -math.inf))
        return parts

    def _argmax(self, scores: Tensor) -> Tensor:
        """Returns the index of the highest score within each part, [N, parts]."""
        if self._n_parts == 1:
            return scores.argmax(1, keepdim=True)
        groups = zip(self._grouped(scores), self._groups, strict=True)
        best = [group.reshape(-1, count, size).argmax(2) for group, (size, count) in groups]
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
    """Returns the log-probability and entropy, for `logits` [N, parts * size] and `chosen` [N, parts]."""
    batch_size, parts = chosen.shape
    if parts == 1:
        log_p = logits.log_softmax(1)
        chosen_log_p = log_p.gather(1, chosen)
    else:
        by_part = logits.reshape(batch_size, parts, -1).log_softmax(2)
        log_p, chosen_log_p = by_part.flatten(1), by_part.gather(2, chosen[..., None])[..., 0]
    # The entropy's gradient through log_p sums to 0. A graph takes no second derivative, so it can detach.
    factor = log_p.detach() if torch.compiler.is_compiling() else log_p
    entropy = -(log_p.exp() * factor.clamp(min=_ILLEGAL_LOGIT)).sum(1)  # a model may output -inf
    return chosen_log_p.clamp(min=_ILLEGAL_LOGIT).sum(1), entropy


class Conditions(nn.Module):
    """Action masks that depend on the values chosen for other parts of the action.

    Part i's mask is a table with one axis per part in `given[i]`, and a last axis for its own values. The
    tables are flattened and concatenated. Selecting one row of each gives an ordinary mask.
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
        """The length of the longest chain of parts in which each depends on the previous one."""

    def forward(self, tables: Tensor, chosen: Tensor) -> Tensor:
        """Returns the mask [N, values], given the zero-based choices `chosen` [N, parts]."""
        row_offsets = (chosen[:, :, None] * self.strides).sum(1)
        return tables.gather(1, row_offsets.index_select(1, self.part_of) + self.columns)
