"""Actions with several leaves, discrete and continuous."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkit.distributions.base import Distribution


class Mixed(Distribution):
    """One distribution over all discrete leaves side by side, and one over all Boxes. Either may be absent.

    The outputs are the first's and then the second's. `leaves` gives each leaf's shape and whether it
    is a Box.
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

    def noise(self, generator: np.random.Generator, rows: int) -> NDArray[Any]:
        if not isinstance(generator, np.random.Generator):  # one for tensors, which draws whole batches
            return torch.cat([part.noise(generator, rows) for _, part, _ in self._parts()], 1)
        # Row by row, so that a row's noise does not depend on how many are drawn at once.
        return np.block([[part.noise(generator, 1) for _, part, _ in self._parts()] for _ in range(rows)])

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Any:
        return self._split(
            {is_box: part.sample(outputs[:, own], mask, noise[:, own]) for is_box, part, own in self._parts()}
        )

    def greedy(self, outputs: Tensor, mask: Tensor | None) -> Any:
        return self._split(
            {is_box: part.greedy(outputs[:, own], mask) for is_box, part, own in self._parts()}
        )

    def score(self, outputs: Tensor, mask: Tensor | None, action: Any) -> tuple[Tensor, Tensor]:
        scores = []
        for is_box, part, own in self._parts():
            ours = (leaf for leaf, (_, kind) in zip(action, self._leaves, strict=True) if kind == is_box)
            flat = torch.cat([leaf.flatten(1) if leaf.ndim > 1 else leaf[:, None] for leaf in ours], 1)
            scores.append(torch.stack(part.score(outputs[:, own], mask, flat)))
        log_prob, entropy = torch.stack(scores).sum(0)
        return log_prob, entropy

    def _parts(self) -> list[tuple[bool, Distribution, slice]]:
        """Each with whether it is the Boxes', and its columns of the outputs and of the noise."""
        n = self.discrete.size if self.discrete else 0
        both = (False, self.discrete, slice(n)), (True, self.continuous, slice(n, None))
        return [(is_box, part, columns) for is_box, part, columns in both if part]

    def _split(self, flat: dict[bool, Any]) -> list[Any]:
        taken, leaves = {False: 0, True: 0}, []
        for shape, is_box in self._leaves:
            start, taken[is_box] = taken[is_box], taken[is_box] + math.prod(shape)
            leaves.append(flat[is_box][:, start : taken[is_box]].reshape(flat[is_box].shape[0], *shape))
        return leaves
