"""Soft actor-critic with a tuned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import checks, unused
from rlkit.agents import ActorQAgent
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.q_policy_gradient import QPolicyGradient, QPolicyGradientSettings
from rlkit.algos.sac_by_hand import SACByHand
from rlkit.distributions.gaussian import HALF_LOG_2PI, log_tanh_slope
from rlkit.models import Encoded
from rlkit.replay import Sample


@dataclass(frozen=True)
class SACSettings(QPolicyGradientSettings):
    """SAC. A schedule is a number, or linear:START:END:STEPS."""

    temperature: float = 1.0
    """The first weight of the entropy."""
    tune_temperature: bool = True
    """Move it so as to hold the entropy at its target."""
    target_entropy: float | None = None
    """In units where the bounds are -1 and 1. Default: -1 for each dimension of the action."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, checks.positive, "temperature")
        checks.fields(self, checks.flag, "tune_temperature")
        checks.fields(self, checks.finite, "target_entropy")

    def unused(self) -> dict[str, str]:
        reason = "at a fixed temperature. Turn tune_temperature on"
        return super().unused() | unused.unless(self.tune_temperature, reason, "target_entropy")


class SAC(QPolicyGradient):
    """`SAC(ActorQAgent(spec))` takes any field of `SACSettings`."""

    name = "sac"
    Settings = SACSettings

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"log_temperature": self._log_temperature.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._log_temperature.load_state_dict(state["log_temperature"])

    def _make_optimizers(self) -> dict[str, ClippedAdam]:
        self._log_temperature = nn.ParameterList(
            [torch.tensor([math.log(self.settings.temperature)], dtype=torch.float32)]
        )
        return super()._make_optimizers() | {
            "temperature": ClippedAdam(self._log_temperature, math.inf, eps=1e-8)
        }

    def _prepare(self) -> None:
        self._log_temperature.to(self.agent.device)
        super()._prepare()

    def _follow_weights(self) -> None:
        super()._follow_weights()
        # A subclass may have critics of its own making.
        is_plain = self._can_learn_in_numpy() and type(self.agent) is ActorQAgent
        self._by_hand = SACByHand(self.agent, self.target) if is_plain else None

    def _learn(
        self, sample: Sample, lr: float, generator: np.random.Generator
    ) -> tuple[Tensor, dict[str, Any]]:
        if not self._by_hand:
            return super()._learn(sample, lr, generator)
        noises, temperature = self._noises(sample, generator), self._temperature().item()
        with self._descending("critic", lr):
            errors, figures = self._by_hand.critics(sample, noises[0], temperature)
        with self._descending("policy", lr):
            figures |= self._by_hand.policy(sample, noises[1], temperature)
        self._tune_temperature(figures["entropy"], lr)
        self._move_target(self.settings.tau)
        return torch.from_numpy(abs(errors).mean(0)), figures

    def _explore(self) -> dict[str, float]:
        self.agent.explore(uniform=self.steps < self.settings.learning_starts, by_policy=True)
        return {"temperature": self._temperature().item()}

    def _temperature(self) -> Tensor:
        return self._log_temperature[0].detach().exp()  # type: ignore[no-any-return]

    def _sample(self, encoded: Encoded, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A scaled action that gradients pass through, and its log-probability."""
        mean, log_std = self.agent.gaussian(encoded)
        drawn = mean + log_std.exp() * noise
        return drawn.tanh(), -(noise.square() / 2 + HALF_LOG_2PI + log_std + log_tanh_slope(drawn)).sum(1)

    def _next_value(self, observation: list[Tensor], noise: Tensor) -> Tensor:
        action, log_prob = self._sample(self.agent(observation), noise)
        value: Tensor = self.target.q_values(self.target(observation), action, 2).amin(0)
        return value - self._temperature() * log_prob

    def _policy_loss(self, encoded: Encoded, noise: Tensor, lr: float) -> tuple[Tensor, dict[str, Any]]:
        action, log_prob = self._sample(encoded, noise)
        loss = (self._temperature() * log_prob - self.agent.q_values(encoded, action, 2).amin(0)).mean()
        self._tune_temperature(entropy := -log_prob.detach().mean(), lr)
        return loss, {"entropy": entropy}

    def _tune_temperature(self, entropy: Tensor | float, lr: float) -> None:
        if self.settings.tune_temperature:
            wanted = self.settings.target_entropy
            wanted = -self.agent.bounds.size if wanted is None else wanted
            self._log_temperature[0].grad[0] = entropy - wanted
            self._optimizers["temperature"].step(lr)
