"""The built-in heads for policy and value."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.models.features import Encoded, Features, side_by_side
from rlkit.models.layers import Mlp
from rlkit.models.sets import CandidateScorer


class ActorCriticModel(nn.Module):
    """Separate policy and value MLPs over the same features.

    `scored` is the range of outputs that are the candidates' logits. `critic_features` encodes extra inputs
    that only the value MLP sees.
    """

    def __init__(
        self,
        features: Features,
        n_outputs: int,
        hidden: Sequence[int],
        value_hidden: Sequence[int],
        activation: str,
        scored: range | None,
        critic_features: Features | None = None,
    ) -> None:
        super().__init__()
        width = features.candidates.width if features.candidates else 0
        self._first_scored = scored.start if scored else 0
        n_policy_outputs = n_outputs - len(scored) + width if scored else n_outputs
        # Small output weights start the policy near uniform.
        self.policy = features.head([*hidden, n_policy_outputs], activation, gain=0.01)
        self.critic_features, self._critic_offset = critic_features, sum(features.categories)
        parts = [features] if critic_features is None else [features, critic_features]
        categories = [size for each in parts for size in each.categories]
        self.value = Mlp(
            sum(each.n_dense for each in parts), categories, [*value_hidden, 1], activation, gain=1.0
        )
        self.scorer = CandidateScorer(width) if scored else None

    def forward(self, encoded: Encoded, for_critic: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Returns the distribution's inputs [N, n_outputs] and the value [N, 1].

        The value is NaN if the critic has extra inputs and `for_critic` is None.
        """
        outputs = self.outputs(encoded)
        if self.critic_features is None:
            return outputs, self.value(encoded.dense, encoded.indices)
        if for_critic is None:
            return outputs, torch.full_like(outputs[:, :1], math.nan)
        critic = self.critic_features(for_critic, None, None)
        shifted = None if critic.indices is None else critic.indices + self._critic_offset
        return outputs, self.value(_joined(encoded.dense, critic.dense), _joined(encoded.indices, shifted))

    def outputs(self, encoded: Encoded) -> Tensor:
        outputs: Tensor = self.policy(encoded.dense, encoded.indices)
        if not self.scorer:
            return outputs
        others, query = outputs[:, self.scorer.width :], outputs[:, : self.scorer.width]
        logits, start = self.scorer(encoded.candidates, query), self._first_scored
        return torch.cat([others[:, :start], logits, others[:, start:]], 1) if others.shape[1] else logits


def _joined(*parts: Tensor | None) -> Any:
    return side_by_side([part for part in parts if part is not None])
