"""Soft actor-critic with a tuned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkit import checks, unused
from rlkit.algos.minibatch import Draw, Minibatch
from rlkit.algos.objective import Objective
from rlkit.algos.optimizer import Optimizer
from rlkit.algos.q_policy_gradient import QPolicyGradient, QPolicyGradientSettings
from rlkit.buffers import Batch
from rlkit.distributions.gaussian import HALF_LOG_2PI, log_tanh_slope
from rlkit.models import Encoded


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
    takes_tensors = True
    Settings = SACSettings
    _downloaded: Any = None
    """The temperature after this update's last step."""

    @property
    def temperature(self) -> Tensor:
        return self._log_temperature[0].detach().exp()  # type: ignore[no-any-return]

    def next_value(self, minibatch: Minibatch) -> Tensor:
        action, log_prob = self._sample(self.agent(minibatch.next_observation), minibatch.next_noise)
        value: Tensor = self.target.q_values(self.target(minibatch.next_observation), action, 2).amin(0)
        return value - self.temperature * log_prob

    def actor_loss(self, minibatch: Minibatch) -> tuple[Tensor, dict[str, Any]]:
        """The temperature is tuned by the statistic `entropy`."""
        encoded = self.agent(minibatch.observation)
        action, log_prob = self._sample(encoded, minibatch.noise)
        loss = (self.temperature * log_prob - self.agent.q_values(encoded, action, 2).amin(0)).mean()
        return loss, {"policy_loss": loss, "entropy": -log_prob.mean()}

    def learn(self, batch: Batch) -> dict[str, float]:
        self._log_temperature.to(self.agent.device)
        self._tuner.prepare()
        return super().learn(batch)

    def explore(self) -> dict[str, float]:
        self.agent.explore(uniform=self._acts_at_random(), by_policy=True)
        downloaded, self._downloaded = self._downloaded, None
        return {"temperature": (self.temperature if downloaded is None else downloaded).item()}

    def state_dict(self) -> dict[str, Any]:
        own = {"log_temperature": self._log_temperature.state_dict(), "tuner": self._tuner.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._log_temperature.load_state_dict(state["log_temperature"])
        self._tuner.load_state_dict(state["tuner"])

    def _counts_on_raw_rewards(self) -> bool:
        return super()._counts_on_raw_rewards() or not self.settings.tune_temperature

    def _add_objectives(self) -> None:
        super()._add_objectives()
        first = torch.tensor([math.log(self.settings.temperature)], dtype=torch.float32)
        self._log_temperature = nn.ParameterList([first])
        self._tuner = Optimizer(self._log_temperature.named_parameters, math.inf, self.adam_eps)

    def _download(self) -> None:
        (self._downloaded,) = Objective.download(self.objectives.values(), self.temperature)

    def _gradient_steps(self, minibatch: list[Draw]) -> Objective:
        critics = super()._gradient_steps(minibatch)
        if self.settings.tune_temperature:
            wanted = self.settings.target_entropy
            wanted = -self.agent.bounds.size if wanted is None else wanted
            self._tuner.flat_grad.fill_(self.objectives["actor_loss"].latest("entropy") - wanted)
            self._tuner.step(self.lr)
        return critics

    def _sample(self, encoded: Encoded, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A scaled action that gradients pass through, and its log-probability."""
        mean, log_std = self.agent.gaussian(encoded)
        drawn = mean + log_std.exp() * noise
        return drawn.tanh(), -(noise.square() / 2 + HALF_LOG_2PI + log_std + log_tanh_slope(drawn)).sum(1)
