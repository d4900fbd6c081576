"""Deep Q-learning (Mnih et al., 2015), with action masks and the usual extensions as options."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import checks, unused
from rlkit.agents import QAgent
from rlkit.algos import losses
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.dqn_by_hand import ByHand
from rlkit.algos.off_policy import OffPolicy, OffPolicySettings
from rlkit.algos.return_range import ReturnRange
from rlkit.algos.schedules import Linear, Schedule, as_fraction_schedule, value_at
from rlkit.buffers import Batch
from rlkit.errors import UsageError
from rlkit.replay import Sample
from rlkit.replay.storage import Seen

_EPSILON = Linear(1.0, 0.05, 50_000)


@dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    """DQN. A schedule is a number, or linear:START:END:STEPS. Dueling and categorical are the agent's."""

    lr: Schedule = 5e-4
    """Adam's learning rate. With --steps, the command line's default falls from 1e-3 to 5e-5 over them."""
    minibatch_size: int = 128
    """Steps in one gradient step."""
    replay_ratio: float = 16.0
    """Steps learned from for each step sampled. Over minibatch_size, it is the gradient steps for each."""
    double: bool = True
    """Let the learning network choose the next action, and the target network value it."""
    target_every: int = 100
    """Gradient steps between copies to the target network."""
    epsilon: Schedule = _EPSILON
    """The chance of a random legal action. With --steps, the command line's falls over the first 25%."""
    epsilon_spread: float = 0.0
    """Give each env its own, from epsilon down to epsilon ** (1 + this)."""
    huber_delta: float = 1.0
    """Errors count as squares up to this size, and linearly beyond it."""
    value_rescaling: bool = False
    """Learn about the square root of the values, which suits rewards of any size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, checks.flag, "double", "value_rescaling")
        checks.fields(self, checks.count, "target_every")
        checks.fields(self, as_fraction_schedule, "epsilon")
        checks.fields(self, checks.number, "epsilon_spread")
        checks.fields(self, checks.positive, "huber_delta")


class DQN(OffPolicy):
    """`DQN(QAgent(spec, dueling=True), n_step=3, prioritized=True)` takes any field of `DQNSettings`."""

    name = "dqn"
    Settings: ClassVar[type[DQNSettings]] = DQNSettings
    Agent = QAgent
    agent: QAgent

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        schedules = (
            {"lr": Linear(1e-3, 5e-5, steps), "epsilon": Linear(1, 0.05, -(-steps // 4))} if steps else {}
        )
        return {"horizon": 16, "algo": schedules}

    def __init__(self, agent: QAgent, **settings: Any) -> None:
        super().__init__(agent, **settings)
        reason = "in a categorical agent, whose loss is a cross-entropy. Turn categorical off"
        unused.refuse(self.settings, unused.unless(not agent.settings.categorical, reason, "huber_delta"))
        self._return_range = ReturnRange()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"return_range": self._return_range.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._return_range.load_state_dict(state["return_range"])

    def _store(self, batch: Batch) -> None:
        super()._store(batch)
        if self.agent.settings.categorical:
            seen, settings = self._return_range, self.settings
            seen.add(
                batch, batch.reward.clip(-1, 1) if settings.clip_rewards else batch.reward, settings.gamma
            )
            ends = torch.tensor([seen.low, seen.high], dtype=torch.float32)
            for network in (self.agent, self.target):
                network.cover(*(losses.rescaled(ends) if settings.value_rescaling else ends).tolist())

    def _burn_in(self) -> int | None:
        if self.agent.state_size:
            raise UsageError("DQN replays single steps, from which a memory cannot learn. Use R2D1.")
        return None

    def _make_optimizers(self) -> dict[str, ClippedAdam]:
        return {"q": ClippedAdam(self.agent, self.settings.max_grad_norm, eps=1e-8)}

    def _explore(self) -> dict[str, float]:
        settings = self.settings
        epsilon = value_at(settings.epsilon, self.steps) if self.steps >= settings.learning_starts else 1.0
        self.agent.explore(epsilon, settings.epsilon_spread)
        return {"epsilon": epsilon}

    def _follow_weights(self) -> None:
        super()._follow_weights()
        is_plain = self._can_learn_in_numpy() and not self.agent.settings.categorical
        self._by_hand = ByHand(self.agent, self.target) if is_plain else None

    def _learn(
        self, sample: Sample, lr: float, generator: np.random.Generator
    ) -> tuple[Tensor, dict[str, Any]]:
        self._optimizers["q"].zero_grad()
        if self._by_hand and not self.settings.value_rescaling:
            errors, loss, q_mean = self._by_hand(sample, self.settings.double, self.settings.huber_delta)
        else:
            errors, loss, q_mean = self._by_autograd(sample)
        figures = {"loss": loss, "q_mean": q_mean, "grad_norm": self._optimizers["q"].step(lr)}
        if self.updates % self.settings.target_every == 0:
            self._move_target(1.0)
        return torch.as_tensor(errors), figures

    def _by_autograd(self, sample: Sample) -> tuple[Any, Any, Any]:
        """Leaves the gradient in the parameters. Gives the errors, the loss and the mean value."""
        agent = self.agent
        outputs, next_outputs, next_target, next_mask = self._outputs(sample)
        with torch.no_grad():
            values = agent.values(next_outputs if self.settings.double else next_target)
            best = (values if next_mask is None else values.masked_fill(~next_mask, -torch.inf)).argmax(1)
            target = self._targets(_of_action(next_target, best), sample)
        first_action = int(agent.spec.action_space.start)  # type: ignore[attr-defined]
        # A sequence's invalid rows have no weight, and may hold any action.
        taken = _of_action(outputs, self._place(sample.action - first_action).clamp(0, outputs.shape[1] - 1))
        if agent.settings.categorical:
            each = -(target * taken.log_softmax(1)).sum(1)
            errors = each.detach() + torch.xlogy(target, target).sum(1)  # the KL divergence
        else:
            each = nn.functional.huber_loss(taken, target, reduction="none", delta=self.settings.huber_delta)
            errors = taken.detach() - target
        loss = (each * self._place(sample.weight)).mean()
        loss.backward()
        return errors, loss.detach(), agent.values(taken.detach()).mean()

    def _outputs(self, sample: Sample) -> tuple[Tensor, Any, Tensor, Tensor | None]:
        """The agent's on the steps; and on their successors, the agent's, the target's and the mask."""
        now, successor = self._inputs(sample.seen), self._inputs(sample.successor)
        with torch.no_grad():
            ours = self.agent(*successor)[0] if self.settings.double else None
            targets = self.target(*successor)[0]
        with self._training_layers():
            return self.agent(*now)[0], ours, targets, successor[1]

    def _inputs(self, seen: Seen, rows: slice = slice(None)) -> tuple[list[Tensor], Tensor | None]:
        mask = None if seen.mask is None else self._place(seen.mask[rows])
        return [self._place(leaf[rows]) for leaf in seen.observation], mask

    def _targets(self, ahead: Tensor, sample: Sample) -> Tensor:
        """From the target network's outputs for the best next action: a value, or chances over the atoms."""
        returns, discount = self._place(sample.returns), self._place(sample.discount)

        def backed_up(value: Tensor) -> Tensor:
            if self.settings.value_rescaling:
                return losses.rescaled(returns + discount * losses.unrescaled(value))
            return returns + discount * value

        if not self.agent.settings.categorical:
            return backed_up(ahead)
        support = self.agent.support
        return losses.projected(backed_up(support[:, None]).t(), ahead.softmax(1), support)


def _of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """[N] of outputs [N, actions], or [N, atoms] of [N, actions, atoms]."""
    return outputs.take_along_dim(action.view(-1, *[1] * (outputs.ndim - 1)), 1).squeeze(1)
