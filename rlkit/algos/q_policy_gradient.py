"""What DDPG, TD3 and SAC share: critics that bootstrap, and a policy that climbs them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import checks, seeding
from rlkit.agents import ActorQAgent
from rlkit.algos.minibatch import Draw, Minibatch
from rlkit.algos.objective import PRIORITY, Objective
from rlkit.algos.off_policy import OffPolicy, OffPolicySettings
from rlkit.replay import Sample


@dataclass(frozen=True)
class QPolicyGradientSettings(OffPolicySettings):
    tau: float = 0.005
    """How far the target networks move towards the learning ones with each step of the policy."""
    max_grad_norm: float = float("inf")
    """Gradients are scaled down to this norm."""
    scale_actions: bool | None = None
    """Find the useful size of the actions, however loose their bounds. Default: on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, checks.fraction, "tau")
        checks.fields(self, checks.positive, "tau")
        checks.fields(self, checks.flag, "scale_actions")


class QPolicyGradient(OffPolicy):
    """Its minibatches also have standard normal `noise` and `next_noise`, each [N, the action's size]."""

    Agent = ActorQAgent
    agent: ActorQAgent
    n_critics = 2

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        return {"n_envs": 2, "horizon": 16}

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"scale_actions": True}

    def critic_loss(self, minibatch: Minibatch) -> tuple[Tensor, dict[str, Any]]:
        """Descended by the critics and any encoder."""
        agent = self.agent
        with torch.no_grad():
            target = minibatch.reward + minibatch.discount * self.next_value(minibatch)
        values = agent.q_values(
            agent(minibatch.observation), agent.bounds.scaled(minibatch.action), self.n_critics
        )
        errors = values - target
        loss = (minibatch.weight * errors.square()).mean()
        return loss, {"critic_loss": loss, "q_mean": values.mean(), PRIORITY: errors.abs().mean(0)}

    @abstractmethod
    def actor_loss(self, minibatch: Minibatch) -> tuple[Tensor, dict[str, Any]]:
        """Descended by the policy's head alone."""

    @abstractmethod
    def next_value(self, minibatch: Minibatch) -> Tensor:
        """[N], of the successors."""

    def _add_objectives(self) -> None:
        self._add_objective("critic_loss", self._critic_weights)
        self._add_objective("actor_loss", self._actor_weights)

    def _critic_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """All but the policy's and an idle critic's, so also any that a subclass of the agent adds."""
        others = "policy.", *(f"critics.{i}." for i in range(self.n_critics, len(self.agent.critics)))
        return ((name, p) for name, p in self.agent.named_parameters() if not name.startswith(others))

    def _actor_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.agent.policy.named_parameters()

    def _is_the_actors_turn(self) -> bool:
        return True

    def _gradient_steps(self, minibatch: list[Draw]) -> Objective:
        critics, actor = self.objectives["critic_loss"], self.objectives["actor_loss"]
        critics.backward(minibatch)
        critics.step(self.lr)
        if self._is_the_actors_turn():
            actor.backward(minibatch)
            actor.step(self.lr)
            self._move_target(self.settings.tau)
        return critics

    def _fields(self, sample: Sample, generator: np.random.Generator) -> dict[str, Any]:
        source = seeding.TensorGenerator(generator, gpu) if (gpu := self.replay.gpu) else generator
        noises = source.standard_normal((2, len(sample.units), self.agent.bounds.size), np.float32)
        return super()._fields(sample, generator) | {"next_noise": noises[0], "noise": noises[1]}
