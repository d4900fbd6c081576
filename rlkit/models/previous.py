"""The previous action and reward, as an input of a recurrent network."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.models.inputs import NormalizedInput
from rlkit.system.arrays import Values, as_float32, namespace


class PreviousStep(nn.Module):
    """A step is packed as floats: 1 and the action's raw values, if wanted, and then the reward, if wanted.

    `action_values` has, for each value in an action, the range that it is one of, or None for a Box's.
    """

    one_hot_columns: Tensor
    one_hot_values: Tensor
    real_columns: Tensor

    def __init__(self, action_values: Sequence[range | None], takes_reward: bool) -> None:
        super().__init__()
        self.takes_action, self.takes_reward = bool(action_values), takes_reward
        self.size = self.takes_action + len(action_values) + takes_reward
        one_hot = [(i, value) for i, values in enumerate(action_values, 1) for value in values or ()]
        real = [i for i, values in enumerate(action_values, 1) if values is None]
        real += [self.size - 1] * takes_reward
        self.n_features = len(one_hot) + len(real)
        for name, entries in (
            ("one_hot_columns", [column for column, _ in one_hot]),
            ("one_hot_values", [value for _, value in one_hot]),
            ("real_columns", real),
        ):
            self.register_buffer(name, torch.tensor(entries, dtype=torch.int64), persistent=False)
        self._real_columns, self.normalizer = real, NormalizedInput((len(real),)) if real else None

    def forward(self, packed: Tensor) -> Tensor:
        """Discrete values become one-hot, and the rest are normalised, and squeezed by a signed logarithm."""
        features = []
        if len(self.one_hot_columns):
            features.append(
                (packed.index_select(1, self.one_hot_columns) == self.one_hot_values) * packed[:, :1]
            )
        if self.normalizer:
            real = self.normalizer(packed.index_select(1, self.real_columns))
            features.append(real.sign() * real.abs().log1p())
        return torch.cat(features, 1)

    def real_values(self, action: Sequence[Values], reward: Values) -> Values:
        """What the normaliser takes of some steps [N]."""
        packed = self.pack(action, reward)
        return namespace(packed).stack([packed[:, i] for i in self._real_columns], 1)  # type: ignore[no-any-return]

    def pack(self, action: Sequence[Values], reward: Values) -> Values:
        """[..., size], from the leaves of some actions and their rewards [...]."""
        xp = namespace(reward)
        parts: list[Any] = [xp.ones_like(reward), *action] if self.takes_action else []
        parts += [reward] * self.takes_reward
        flat = [part.reshape(*reward.shape, math.prod(part.shape[reward.ndim :])) for part in parts]
        return xp.concatenate([as_float32(part) for part in flat or [reward[..., None][..., :0]]], -1)  # type: ignore[no-any-return]
