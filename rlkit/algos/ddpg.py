"""Deep deterministic policy gradient (Lillicrap et al., 2016). TD3 and SAC build on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import checks, seeding
from rlkit.agents import ActorQAgent
from rlkit.algos.minibatch import Microbatch, Minibatch
from rlkit.algos.objective import PRIORITY, LossAndStats, Objective
from rlkit.algos.off_policy import OffPolicy, OffPolicySettings
from rlkit.algos.schedules import Schedule, value_at
from rlkit.replay import Sample
from rlkit.settings import AUTO, Fraction, Limit


@dataclass(frozen=True)
class DDPGSettings(OffPolicySettings):
    max_grad_norm: Limit = math.inf
    tau: Annotated[Fraction, checks.positive] = 0.005
    """How far the target networks move towards the learning ones with each step of the policy."""
    action_noise: Schedule = 0.1
    """The standard deviation of the exploration noise, in units where the bounds are -1 and 1."""
    scale_actions: bool = AUTO
    """Find the useful size of the actions, however loose their bounds. Default: on."""


class DDPG(OffPolicy):
    """Deep deterministic policy gradient.

    `DDPG(ActorQAgent(spec))` takes any field of `DDPGSettings` as a keyword.

    Its minibatches also have standard normal `noise` and `next_noise`, each [N, action size].
    """

    name = "ddpg"
    Settings: ClassVar[type[DDPGSettings]] = DDPGSettings
    Agent = ActorQAgent
    n_critics = 1
    agent: ActorQAgent
    target: ActorQAgent
    settings: DDPGSettings

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        return {"n_envs": 2, "horizon": 16}

    def defaults(self) -> dict[str, object]:
        return super().defaults() | {"scale_actions": True}

    def critic_loss(self, minibatch: Minibatch) -> LossAndStats:
        """Returns the mean squared TD error, which trains the critics and any encoder."""
        agent = self.agent
        with torch.no_grad():
            target = minibatch.reward + minibatch.discount * self.next_value(minibatch)
        values = agent.q_values(
            agent(minibatch.observation), agent.bounds.scaled(minibatch.action), self.n_critics
        )
        errors = values - target
        loss = (minibatch.weight * errors.square()).mean()
        return loss, {"critic_loss": loss, "q_mean": values.mean(), PRIORITY: errors.abs().mean(0)}

    def actor_loss(self, minibatch: Minibatch) -> LossAndStats:
        """Returns the negated Q-value of the policy's action, which trains only the policy head."""
        encoded = self.agent(minibatch.observation)
        loss = -self.agent.q_values(encoded, self.agent.gaussian(encoded)[0].tanh(), 1).mean()
        return loss, {"policy_loss": loss}

    def next_value(self, minibatch: Minibatch) -> Tensor:
        """Returns the value [N] of each `next_observation`, for the critics' target."""
        encoded = self.target(minibatch.next_observation)
        return self.target.q_values(encoded, self.target.gaussian(encoded)[0].tanh(), self.n_critics).amin(0)

    def explore(self) -> dict[str, float]:
        std = value_at(self.settings.action_noise, self.steps)
        self.agent.explore(uniform=self._acts_at_random(), std=std)
        return {"action_noise": std}

    def _gradient_steps(self, minibatch: list[Microbatch]) -> Objective:
        critics, actor = self.objectives["critic_loss"], self.objectives["actor_loss"]
        critics.backward(minibatch)
        critics.step(self.lr)
        if self._is_the_actors_turn():
            actor.backward(minibatch)
            actor.step(self.lr)
            self._move_target(self.settings.tau)
        return critics

    def _is_the_actors_turn(self) -> bool:
        return True

    def _add_objectives(self) -> None:
        self._add_objective("critic_loss", self._critic_weights)
        self._add_objective("actor_loss", self._actor_weights)

    def _critic_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Returns all weights, including a subclass's, except those of the policy and of unused critics."""
        excluded = "policy.", *(f"critics.{i}." for i in range(self.n_critics, len(self.agent.critics)))
        return ((name, p) for name, p in self.agent.named_parameters() if not name.startswith(excluded))

    def _actor_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.agent.policy.named_parameters()

    def _minibatch_fields(self, sample: Sample, generator: np.random.Generator) -> dict[str, object]:
        source = seeding.TensorGenerator(generator, gpu) if (gpu := self.replay.gpu) else generator
        noises = source.standard_normal((2, len(sample.indices), self.agent.bounds.size), np.float32)
        return super()._minibatch_fields(sample, generator) | {"next_noise": noises[0], "noise": noises[1]}
