"""The built-in heads for policy and value."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.models import encoders
from rlkit.models.features import Encoded, Features, side_by_side
from rlkit.models.layers import Mlp


class ActorCriticModel(nn.Module):
    """Two separate perceptrons over the same features. The outputs in `scored` are the candidates' logits.

    `critic_features` are of further inputs, which the value's perceptron alone takes.
    """

    def __init__(
        self,
        features: Features,
        n_outputs: int,
        hidden: Sequence[int],
        activation: str,
        scored: range | None,
        critic_features: Features | None = None,
    ) -> None:
        super().__init__()
        self._scored = scored
        n_own = n_outputs - len(scored) + encoders.WIDTH if scored else n_outputs
        # Small output weights start the policy near uniform.
        self.policy = features.head([*hidden, n_own], activation, gain=0.01)
        self.critic_features, self._shared_rows = critic_features, sum(features.categories)
        both = [features] if critic_features is None else [features, critic_features]
        categories = [size for each in both for size in each.categories]
        self.value = Mlp(sum(each.n_dense for each in both), categories, [*hidden, 1], activation, gain=1.0)
        self.scorer = encoders.CandidateScorer() if scored else None

    def forward(self, encoded: Encoded, for_critic: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The distribution's inputs [N, n_outputs] and the value [N, 1], which is NaN if it lacks inputs."""
        outputs = self.outputs(encoded)
        if self.critic_features is None:
            return outputs, self.value(encoded.dense, encoded.indices)
        if for_critic is None:
            return outputs, torch.full_like(outputs[:, :1], math.nan)
        own = self.critic_features(for_critic, None, None)
        own_rows = None if own.indices is None else own.indices + self._shared_rows
        return outputs, self.value(_joined(encoded.dense, own.dense), _joined(encoded.indices, own_rows))

    def outputs(self, encoded: Encoded) -> Tensor:
        outputs: Tensor = self.policy(encoded.dense, encoded.indices)
        if not (self.scorer and self._scored):
            return outputs
        others, query = outputs[:, encoders.WIDTH :], outputs[:, : encoders.WIDTH]
        start = self._scored.start
        return torch.cat([others[:, :start], self.scorer(encoded.candidates, query), others[:, start:]], 1)


def _joined(*parts: Tensor | None) -> Any:
    return side_by_side([part for part in parts if part is not None])
