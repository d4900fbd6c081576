"""An epsilon-greedy agent that learns the value of each discrete action."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlkit import checks
from rlkit.adapters import spaces
from rlkit.agents.actions import distribution_for
from rlkit.agents.base import ActionTensors
from rlkit.agents.network_agent import NetworkAgent
from rlkit.agents.settings import MemorySettings
from rlkit.buffers import Array
from rlkit.errors import UsageError
from rlkit.models import Input, Past
from rlkit.models.inputs import BoundedInput, NormalizedInput
from rlkit.settings import Count, OnlyIf

_GOLDEN_RATIO = (5**0.5 - 1) / 2
# A greedy policy earns more than the exploring one, so the atoms must reach _MARGIN times beyond the returns
# so far. When they do not, they grow to _GROWTH times those returns.
_MARGIN, _GROWTH = 1.1, 1.5
_IF_CATEGORICAL = OnlyIf(lambda settings: settings.categorical, "unless categorical is on. Turn that on")
_IF_DUELING = OnlyIf(
    lambda settings: settings.dueling, "without a head for the state's value. Turn dueling on"
)


def _checked_range(name: str, value: object) -> tuple[float, float]:
    if isinstance(value, list | tuple) and len(value) == 2:
        low, high = (checks.finite(f"each end of {name}", end) for end in value)
        if low < high:
            return low, high
    raise UsageError(f"{name} must be a low and a higher number, not {value!r}")


@dataclass(frozen=True)
class QSettings(MemorySettings):
    value_hidden: Annotated[tuple[Count, ...] | None, _IF_DUELING] = None
    dueling: bool = False
    """Learn a state's value apart from the actions' advantages."""
    categorical: bool = False
    """Learn the distribution of the return, and not only its mean."""
    atoms: Annotated[int, partial(checks.count, least=2), _IF_CATEGORICAL] = 51
    """The number of values that a categorical return can take."""
    value_range: Annotated[tuple[float, float], _checked_range, _IF_CATEGORICAL] = (-10.0, 10.0)
    """The lowest and highest atom at the start. The range grows to cover the returns that are seen."""


class QAgent(NetworkAgent):
    """For DQN and R2D1. See `NetworkAgent` for the arguments."""

    kind = "q"
    Settings = QSettings
    default_hidden = (128, 128)
    settings: QSettings
    support: Tensor
    exploration: Tensor

    def explore(self, epsilon: float, spread: float = 0.0) -> None:
        """Sets the chance of a random action: from `epsilon` to `epsilon ** (1 + spread)` across envs."""
        self.exploration.copy_(torch.tensor([epsilon, spread]), non_blocking=self.exploration.is_cuda)

    def forward(
        self, observation: Sequence[Tensor], mask: Tensor | None = None, past: Past | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns Q-values [N, actions] (if categorical, logits [N, actions, atoms]) and any hidden state."""
        with self.autocast():
            dense, indices, _, hidden = self.encode(observation, past)
            outputs = self.actions(dense, indices).view(-1, self.distribution.size, len(self.support))
            if self.value:
                # The mean is over the legal actions only, because the others are never trained.
                legal = torch.ones_like(outputs, dtype=torch.bool) if mask is None else mask[..., None]
                mean = torch.where(legal, outputs, 0).sum(1, True) / legal.sum(1, True).clamp(min=1)
                outputs = outputs - mean + self.value(dense, indices)[:, None]
        return outputs if self.settings.categorical else outputs[..., 0], hidden

    def values(self, outputs: Tensor) -> Tensor:
        """Returns the expected return of each action, from the outputs of `forward`."""
        return outputs.softmax(-1) @ self.support if self.settings.categorical else outputs

    def act(
        self, observation: Sequence[Tensor], mask: Tensor | None, noise: Tensor | None, past: Past | None
    ) -> tuple[ActionTensors, Tensor, Tensor | None]:
        outputs, hidden = self(observation, mask, past)
        scores = values = self.values(outputs)
        if noise is not None:
            epsilon, spread = self.exploration
            scores = torch.where(
                noise[:, :1] <= epsilon ** (1 + spread * noise[:, 1:2]), noise[:, 2:], values
            )
        return self.distribution.greedy(scores, mask), values, hidden

    def estimate_value(self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None) -> Tensor:
        """The value of the best legal action."""
        values = self.values(self(observation, mask, past)[0])
        return (values if mask is None else torch.where(mask, values, -torch.inf)).amax(1)

    def learning_outputs(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> Sequence[Tensor]:
        outputs = self(observation, mask, past)[0]
        # A gradient step also holds the online and target outputs for the next observations.
        return outputs, outputs.clone(), outputs.clone()

    def cover(self, low: float, high: float) -> None:
        """Widens the atoms' range unless it covers returns from `low` to `high` with a margin.

        The actions keep their order, and the network learns the new scale. Large increments keep this rare.
        """
        v_min, v_max = ends = self.support[[0, -1]].tolist()
        v_min = _GROWTH * low if low < 0 and _MARGIN * low < v_min else v_min
        v_max = _GROWTH * high if high > 0 and _MARGIN * high > v_max else v_max
        if [v_min, v_max] != ends:
            self.support.copy_(torch.linspace(v_min, v_max, len(self.support), dtype=torch.float32))

    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        noise = generator.random((rows, self.noise_size))
        # The env's position in the spread. The golden ratio covers [0, 1) evenly for any number of envs.
        noise[:, 1] = column * _GOLDEN_RATIO % 1
        return noise

    def _make_inputs(self) -> list[Input]:
        inputs_and_spaces: Any = zip(
            super()._make_inputs(), spaces.leaf_spaces(self.spec.observation_space), strict=True
        )
        return [
            BoundedInput(space) if type(leaf) is NormalizedInput and not leaf.is_image else leaf
            for leaf, space in inputs_and_spaces
        ]

    def _build_heads(self, hidden: Sequence[int]) -> None:
        settings, space = self.settings, self.spec.action_space
        if not isinstance(space, Discrete):
            raise UsageError(
                f"DQN and R2D1 compare all actions' values, so they need a Discrete space, not {space}. "
                "PPO and A2C take any space, and SAC, TD3 and DDPG a Box."
            )
        self.distribution = distribution_for(self.spec)
        self.noise_size, atoms = 2 + self.distribution.size, settings.atoms if settings.categorical else 1
        self.register_buffer("exploration", torch.tensor([1.0, 0.0]))
        self.actions = self.features.head(
            [*hidden, self.distribution.size * atoms], settings.activation, None
        )
        self.value = (
            self.features.head([*self.value_widths, atoms], settings.activation, None)
            if settings.dueling
            else None
        )
        support = torch.linspace(*settings.value_range, atoms)
        self.register_buffer("support", support, persistent=settings.categorical)
