"""What DDPG, TD3 and SAC share: critics that bootstrap, and a policy that climbs them."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import checks
from rlkit.agents import ActorQAgent
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.off_policy import OffPolicy, OffPolicySettings
from rlkit.buffers import Array
from rlkit.models import Encoded
from rlkit.replay import Sample


@dataclass(frozen=True)
class QPolicyGradientSettings(OffPolicySettings):
    tau: float = 0.005
    """How far the target networks move towards the learning ones with each step of the policy."""
    max_grad_norm: float = float("inf")
    """Gradients are scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, checks.fraction, "tau")
        checks.fields(self, checks.positive, "tau")


class QPolicyGradient(OffPolicy):
    Agent = ActorQAgent
    agent: ActorQAgent
    n_critics = 2

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        return {"n_envs": 2, "horizon": 16}

    @abstractmethod
    def _next_value(self, observation: list[Tensor], noise: Tensor) -> Tensor:
        """[N], of the successors."""

    @abstractmethod
    def _policy_loss(self, encoded: Encoded, noise: Tensor, lr: float) -> tuple[Tensor, dict[str, Any]]:
        """With any further figures for the log."""

    def _is_the_policys_turn(self) -> bool:
        return True

    def _make_optimizers(self) -> dict[str, ClippedAdam]:
        agent = self.agent
        critic = nn.ModuleList(
            [agent.features, *filter(None, [agent.encoder]), *agent.critics[: self.n_critics]]
        )
        parts = {"critic": critic, "policy": agent.policy}
        return {
            name: ClippedAdam(part, self.settings.max_grad_norm, eps=1e-8) for name, part in parts.items()
        }

    def _learn(
        self, sample: Sample, lr: float, generator: np.random.Generator
    ) -> tuple[Tensor, dict[str, Any]]:
        agent, place = self.agent, self._place
        noises = place(self._noises(sample, generator))
        with torch.no_grad():
            ahead = self._next_value([place(leaf) for leaf in sample.successor.observation], noises[0])
            target = place(sample.returns) + place(sample.discount) * ahead
        with self._training_layers():
            encoded = agent([place(leaf) for leaf in sample.seen.observation])
            values = agent.q_values(encoded, agent.bounds.scaled(place(sample.action)), self.n_critics)
        errors = values - target
        loss = (errors.square() * place(sample.weight)).mean()
        with self._descending("critic", lr):
            loss.backward()
        figures = {"critic_loss": loss.detach(), "q_mean": values.detach().mean()}
        if self._is_the_policys_turn():
            fixed = encoded._replace(dense=None if encoded.dense is None else encoded.dense.detach())
            with _frozen(self._optimizers["critic"].parameters), self._descending("policy", lr):
                with self._training_layers(part=1):
                    loss, further = self._policy_loss(fixed, noises[1], lr)
                loss.backward()
            self._move_target(self.settings.tau)
            figures |= {"policy_loss": loss.detach(), **further}
        return errors.detach().abs().mean(0), figures

    def _noises(self, sample: Sample, generator: np.random.Generator) -> Array:
        """For the successors' actions, and for the policy's own."""
        return generator.standard_normal((2, len(sample.units), self.agent.bounds.size), np.float32)

    @contextmanager
    def _descending(self, name: str, lr: float) -> Iterator[None]:
        """The block fills in the gradients."""
        optimizer = self._optimizers[name]
        optimizer.zero_grad()
        yield
        optimizer.step(lr)


@contextmanager
def _frozen(parameters: list[Tensor]) -> Iterator[None]:
    """Spares a backward pass their gradients."""
    try:
        for parameter in parameters:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True
