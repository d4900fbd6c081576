"""Choosing from a padded list of candidates, whatever their order."""

import math

import torch
from torch import Tensor, nn

from rlkit.models.init import orthogonal
from rlkit.models.mlp import Mlp, in_float32

WIDTH = 64


class CandidateEncoder(nn.Module):
    """Embeds each candidate with the same weights, and sums the legal ones up by mean, maximum and count."""

    n_pooled = 2 * WIDTH + 1

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.embed = Mlp(shape[1], [], [WIDTH, WIDTH], "relu", gain=1.0)

    def forward(self, features: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor]:
        """From [N, n, F] and [N, n], to the embeddings [N, n, WIDTH] and the summary [N, n_pooled]."""
        counts = torch.ones_like(features[..., :1]).bool() if legal is None else legal[..., None]
        # Padding may hold anything, so it is wiped before it can overflow.
        embedded = self.embed(torch.where(counts, features, 0), None).relu() * counts
        total = counts.sum(1).clamp(min=1).float()
        return embedded, torch.cat([embedded.sum(1) / total, embedded.amax(1), total.log()], 1)


class CandidateScorer(nn.Module):
    """A logit for each candidate: its key times a query that stands for everything else.

    A query that was added to the keys could cancel in the softmax, which would leave the policy blind to it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.key = orthogonal(nn.Linear(WIDTH, WIDTH))

    def forward(self, candidates: Tensor, query: Tensor) -> Tensor:
        keys = in_float32(self.key, candidates).relu()
        return (keys * query[:, None]).sum(2) / math.sqrt(WIDTH)
