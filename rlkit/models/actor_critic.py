"""The built-in heads for policy and value."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlkit.models import candidates
from rlkit.models.features import Encoded, Features


class ActorCriticModel(nn.Module):
    """Two separate perceptrons over the same features. The outputs in `scored` are the candidates' logits."""

    def __init__(
        self, features: Features, n_outputs: int, hidden: Sequence[int], activation: str, scored: range | None
    ) -> None:
        super().__init__()
        self._scored = scored
        n_own = n_outputs - len(scored) + candidates.WIDTH if scored else n_outputs
        # Small output weights start the policy near uniform.
        self.policy = features.head([*hidden, n_own], activation, gain=0.01)
        self.value = features.head([*hidden, 1], activation, gain=1.0)
        self.scorer = candidates.CandidateScorer() if scored else None

    def forward(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """The distribution's inputs [N, n_outputs] and the value [N, 1]."""
        return self.outputs(encoded), self.value(encoded.dense, encoded.indices)

    def outputs(self, encoded: Encoded) -> Tensor:
        outputs: Tensor = self.policy(encoded.dense, encoded.indices)
        if not (self.scorer and self._scored):
            return outputs
        others, query = outputs[:, candidates.WIDTH :], outputs[:, : candidates.WIDTH]
        start = self._scored.start
        return torch.cat([others[:, :start], self.scorer(encoded.candidates, query), others[:, start:]], 1)
