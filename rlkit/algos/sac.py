"""Soft actor-critic with a tuned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from rlkit.algos.ddpg import DDPG, DDPGSettings
from rlkit.algos.minibatch import Microbatch, Minibatch
from rlkit.algos.objective import LossAndStats, Objective
from rlkit.algos.optimizer import Optimizer
from rlkit.algos.schedules import Schedule, value_at
from rlkit.buffers import Array, Batch
from rlkit.distributions.box import HALF_LOG_2PI, log_tanh_slope
from rlkit.models import Encoded
from rlkit.settings import Finite, OnlyIf, Positive

_IF_TUNED = OnlyIf(
    lambda settings: settings.tune_temperature, "at a fixed temperature. Turn tune_temperature on"
)


@dataclass(frozen=True)
class SACSettings(DDPGSettings):
    action_noise: Schedule = 0.0
    """The standard deviation of extra noise on the policy's samples, where the bounds are -1 and 1."""
    temperature: Positive = 1.0
    """The initial weight of the entropy bonus."""
    tune_temperature: bool = True
    """Adjust the temperature to hold the entropy at its target."""
    target_entropy: Annotated[Finite | None, _IF_TUNED] = None
    """In units where the bounds are -1 and 1. Default: -1 for each dimension of the action."""


class SAC(DDPG):
    """Soft actor-critic, with a tuned temperature.

    `SAC(ActorQAgent(spec))` takes any field of `SACSettings`.
    """

    name = "sac"
    takes_tensors = True
    Settings = SACSettings
    n_critics = 2
    settings: SACSettings
    _downloaded: Array | None = None
    """The host's copy of the temperature after this update's last step."""

    @property
    def temperature(self) -> Tensor:
        return self._log_temperature[0].detach().exp()  # type: ignore[no-any-return]

    def next_value(self, minibatch: Minibatch) -> Tensor:
        action, log_prob = self._sample(self.agent(minibatch.next_observation), minibatch.next_noise)
        value: Tensor = self.target.q_values(self.target(minibatch.next_observation), action, 2).amin(0)
        return value - self.temperature * log_prob

    def actor_loss(self, minibatch: Minibatch) -> LossAndStats:
        """Returns the policy loss. Its `entropy` statistic is used to tune the temperature."""
        encoded = self.agent(minibatch.observation)
        action, log_prob = self._sample(encoded, minibatch.noise)
        loss = (self.temperature * log_prob - self.agent.q_values(encoded, action, 2).amin(0)).mean()
        return loss, {"policy_loss": loss, "entropy": -log_prob.mean()}

    def learn(self, batch: Batch) -> dict[str, float]:
        self._log_temperature.to(self.agent.device)
        self._tuner.prepare()
        return super().learn(batch)

    def explore(self) -> dict[str, float]:
        std = value_at(self.settings.action_noise, self.steps)
        self.agent.explore(uniform=self._acts_at_random(), by_policy=True, std=std)
        downloaded, self._downloaded = self._downloaded, None
        return {"temperature": (self.temperature if downloaded is None else downloaded).item()}

    def state_dict(self) -> dict[str, Any]:
        state = {"log_temperature": self._log_temperature.state_dict(), "tuner": self._tuner.state_dict()}
        return super().state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._log_temperature.load_state_dict(state["log_temperature"])
        self._tuner.load_state_dict(state["tuner"])

    def _needs_raw_rewards(self) -> bool:
        return super()._needs_raw_rewards() or not self.settings.tune_temperature

    def _add_objectives(self) -> None:
        super()._add_objectives()
        initial = torch.tensor([math.log(self.settings.temperature)], dtype=torch.float32)
        self._log_temperature = nn.ParameterList([initial])
        self._tuner = Optimizer(self._log_temperature.named_parameters, math.inf, self.adam_eps)

    def _download(self) -> None:
        (self._downloaded,) = Objective.download(self.objectives.values(), self.temperature)

    def _gradient_steps(self, minibatch: list[Microbatch]) -> Objective:
        critics = super()._gradient_steps(minibatch)
        if self.settings.tune_temperature:
            target_entropy = self.settings.target_entropy
            target_entropy = -self.agent.bounds.size if target_entropy is None else target_entropy
            self._tuner.flat_grad.fill_(self.objectives["actor_loss"].last_stat("entropy") - target_entropy)
            self._tuner.step(self.lr)
        return critics

    def _sample(self, encoded: Encoded, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a reparameterised action in [-1, 1], and its log-probability."""
        mean, log_std = self.agent.gaussian(encoded)
        pre_tanh = mean + log_std.exp() * noise
        return pre_tanh.tanh(), -(noise.square() / 2 + HALF_LOG_2PI + log_std + log_tanh_slope(pre_tanh)).sum(
            1
        )
