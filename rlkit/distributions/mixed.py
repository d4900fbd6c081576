"""A distribution over actions with several leaves, which may be discrete or continuous."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit.buffers import Array
from rlkit.distributions.base import Distribution


class Mixed(Distribution):
    """Combines one distribution over all discrete leaves with one over all Boxes. Either may be None.

    The model's outputs for the discrete distribution come first. `leaves` holds each leaf's shape and whether
    it is a Box.
    """

    def __init__(
        self,
        discrete: Distribution | None,
        continuous: Distribution | None,
        leaves: Sequence[tuple[tuple[int, ...], bool]],
    ) -> None:
        super().__init__()
        self.discrete, self.continuous, self._leaves = discrete, continuous, leaves
        self.size = sum(part.size for part in (discrete, continuous) if part)
        self.noise_size = sum(part.noise_size for part in (discrete, continuous) if part)

    def noise(self, generator: np.random.Generator, rows: int) -> Array:
        if not isinstance(generator, np.random.Generator):  # a tensor generator draws whole batches
            return torch.cat([part.noise(generator, rows) for _, part, _ in self._parts()], 1)
        # Drawn one action at a time, so that an action's noise does not depend on the batch size.
        return np.block([[part.noise(generator, 1) for _, part, _ in self._parts()] for _ in range(rows)])

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> list[Tensor]:
        return self._split(
            {
                is_box: part.sample(outputs[:, columns], mask, noise[:, columns])
                for is_box, part, columns in self._parts()
            }
        )

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> list[Tensor]:
        return self._split(
            {is_box: part.greedy(outputs[:, columns], mask) for is_box, part, columns in self._parts()}
        )

    def score(self, outputs: Tensor, mask: Tensor | None, action: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        scores = []
        for is_box, part, columns in self._parts():
            leaves = (leaf for leaf, (_, kind) in zip(action, self._leaves, strict=True) if kind == is_box)
            flat = torch.cat([leaf.flatten(1) if leaf.ndim > 1 else leaf[:, None] for leaf in leaves], 1)
            scores.append(torch.stack(part.score(outputs[:, columns], mask, flat)))
        log_prob, entropy = torch.stack(scores).sum(0)
        return log_prob, entropy

    def probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        assert self.discrete
        return self.discrete.probabilities(outputs[:, : self.discrete.size], mask)

    @property
    def has_probabilities(self) -> bool:
        return super().has_probabilities and self.discrete is not None and self.discrete.has_probabilities

    def _parts(self) -> list[tuple[bool, Distribution, slice]]:
        """Returns (is_box, distribution, its columns of the outputs and the noise) for each distribution."""
        n = self.discrete.size if self.discrete else 0
        both = (False, self.discrete, slice(n)), (True, self.continuous, slice(n, None))
        return [(is_box, part, columns) for is_box, part, columns in both if part]

    def _split(self, flat: dict[bool, Tensor]) -> list[Tensor]:
        offsets, leaves = {False: 0, True: 0}, []
        for shape, is_box in self._leaves:
            start, offsets[is_box] = offsets[is_box], offsets[is_box] + math.prod(shape)
            leaves.append(flat[is_box][:, start : offsets[is_box]].reshape(flat[is_box].shape[0], *shape))
        return leaves
