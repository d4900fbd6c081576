"""Deep Q-learning (Mnih et al., 2015), with action masks and the usual extensions as options."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit import private_apis
from rlkit.agents import QAgent
from rlkit.agents.q_agent import QSettings
from rlkit.algos import returns
from rlkit.algos.minibatch import Microbatch, Minibatch
from rlkit.algos.objective import PRIORITY, LossAndStats, Objective
from rlkit.algos.off_policy import OffPolicy, OffPolicySettings
from rlkit.algos.reward_statistics import ReturnRange
from rlkit.algos.schedules import FractionSchedule, Linear, Schedule, value_at
from rlkit.buffers import Batch
from rlkit.errors import UsageError
from rlkit.settings import AUTO, Count, NonNegative, Positive, unused_unless


@dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    lr: Schedule = AUTO
    """Adam's learning rate. Default: from 1e-3, or 4e-4 if large, to a twentieth over planned_steps."""
    minibatch_size: Count = 128
    replay_ratio: Positive = 16.0
    n_step: Count = AUTO
    """Rewards to sum before bootstrapping. Default: 3."""
    double: bool = True
    """Let the learning network choose the next action, and the target network value it."""
    target_every: Count = 100
    """Gradient steps between copies to the target network."""
    epsilon: FractionSchedule = AUTO
    """The chance of a random legal action. Default: from 1 to 0.05 in the first quarter of planned_steps."""
    epsilon_spread: NonNegative = 0.0
    """Give each env its own epsilon, from epsilon down to epsilon ** (1 + this)."""
    huber_delta: Positive = 1.0
    """Errors count as squares up to this size, and linearly beyond it."""
    value_rescaling: bool = False
    """Compress value targets to roughly their square root, which suits rewards of any size."""


class DQN(OffPolicy):
    """Deep Q-learning, with action masks.

    `DQN(QAgent(spec, dueling=True), n_step=3, prioritized=True)` takes any field of `DQNSettings`.
    """

    name = "dqn"
    Settings: ClassVar[type[DQNSettings]] = DQNSettings
    Agent = QAgent
    agent: QAgent
    target: QAgent
    settings: DQNSettings

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        return {"horizon": 16}

    def defaults(self) -> dict[str, object]:
        steps = self.planned_steps
        lr = 4e-4 if self.agent.is_large else 1e-3
        defaults = {"lr": Linear(lr, lr / 20, steps), "epsilon": Linear(1, 0.05, -(-steps // 4)), "n_step": 3}
        return super().defaults() | defaults

    def __init__(self, agent: QAgent, **settings: object) -> None:
        super().__init__(agent, **settings)
        reason = "in a categorical agent, whose loss is a cross-entropy. Turn categorical off"
        self.settings.refuse_unused(unused_unless(not agent.settings.categorical, reason, "huber_delta"))
        self._return_range, self._first_action = ReturnRange(), int(agent.spec.action_space.start)  # type: ignore[attr-defined]
        self._covered: tuple[object, ...] = ()

    def loss(self, minibatch: Minibatch) -> LossAndStats:
        agent, legal = self.agent, minibatch.next_mask
        outputs, next_outputs, next_target = self._outputs(minibatch)
        with torch.no_grad():
            values = agent.values(next_outputs if self.settings.double else next_target)
            next_action = (values if legal is None else values.masked_fill(~legal, -torch.inf)).argmax(1)
            target = self._targets(_of_action(next_target, next_action), minibatch)
        # The invalid steps of a sequence have weight 0 and may hold any action, hence the clamp.
        chosen = _of_action(outputs, (minibatch.action - self._first_action).clamp(0, outputs.shape[1] - 1))
        if agent.settings.categorical:
            losses = -(target * chosen.log_softmax(1)).sum(1)
            errors = losses + (target * target.clamp(min=1e-30).log()).sum(1)  # the KL divergence
        else:
            errors = chosen - target
            slope = errors.detach().clamp(-self.settings.huber_delta, self.settings.huber_delta)
            losses = slope * (errors - slope / 2)  # Huber's loss
        loss = (minibatch.weight * losses).mean()
        value = (
            returns.unrescaled(agent.values(chosen))
            if self.settings.value_rescaling
            else agent.values(chosen)
        )
        return loss, {"loss": loss, "q_mean": value.mean(), PRIORITY: errors}

    def explore(self) -> dict[str, float]:
        settings = self.settings
        epsilon = 1.0 if self._acts_at_random() else value_at(settings.epsilon, self.steps)
        self.agent.explore(epsilon, settings.epsilon_spread)
        return {"epsilon": epsilon}

    def note_value_units(self) -> None:
        self.agent.set_value_units(self.reward_scale, self.settings.value_rescaling)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"return_range": self._return_range.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._return_range.load_state_dict(state["return_range"])

    def _store(self, batch: Batch) -> None:
        super()._store(batch)
        if self.agent.settings.categorical:
            return_range, settings = self._return_range, self.settings
            return_range.add(batch, self._rewards_of(batch) / self.reward_scale, settings.gamma)
            # Reading the atoms waits for the GPU, so do it only when they or the return range have changed.
            if self._covered != self._coverage():
                ends = torch.tensor([return_range.low, return_range.high], dtype=torch.float32)
                for network in (self.agent, self.target):
                    network.cover(*(returns.rescaled(ends) if settings.value_rescaling else ends).tolist())
                self._covered = self._coverage()

    def _needs_raw_rewards(self) -> bool:
        is_given = self.settings.huber_delta != DQNSettings.huber_delta
        is_given |= self.agent.settings.value_range != QSettings.value_range
        return is_given or super()._needs_raw_rewards()

    def _coverage(self) -> tuple[object, ...]:
        """Returns a key that changes whenever the return range or either network's atoms change."""
        atoms = [
            (id(network.support), private_apis.write_count(network.support))
            for network in (self.agent, self.target)
        ]
        return self._return_range.low, self._return_range.high, *atoms

    def _burn_in(self) -> int | None:
        if self.agent.state_size:
            raise UsageError("DQN replays single steps, from which a memory cannot learn. Use R2D1.")
        return None

    def _gradient_steps(self, minibatch: list[Microbatch]) -> Objective:
        objective = self.objectives["loss"]
        objective.backward(minibatch)
        objective.step(self.lr)
        if self.updates % self.settings.target_every == 0:
            self._move_target(1.0)
        return objective

    def _outputs(self, minibatch: Minibatch) -> tuple[Tensor, Any, Tensor]:
        """Returns the online outputs, then the next step's online (if `double`) and target outputs."""
        successor = minibatch.next_observation, minibatch.next_mask
        with torch.no_grad():
            next_online = self.agent(*successor)[0] if self.settings.double else None
            next_target = self.target(*successor)[0]
        return self.agent(minibatch.observation, minibatch.mask)[0], next_online, next_target

    def _targets(self, next_outputs: Tensor, minibatch: Minibatch) -> Tensor:
        """Returns TD targets [N], or distributions [N, atoms], from the next action's target outputs."""

        def backed_up(value: Tensor) -> Tensor:
            if self.settings.value_rescaling:
                return returns.rescaled(minibatch.reward + minibatch.discount * returns.unrescaled(value))
            return minibatch.reward + minibatch.discount * value  # type: ignore[no-any-return]

        if not self.agent.settings.categorical:
            return backed_up(next_outputs)
        support = self.agent.support
        return returns.projected(backed_up(support[:, None]).t(), next_outputs.softmax(1), support)


def _of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """Selects each sample's action: [N, actions] becomes [N], and [N, actions, atoms] becomes [N, atoms]."""
    index = action.view(-1, *[1] * (outputs.ndim - 1)).expand(-1, 1, *outputs.shape[2:])
    return outputs.gather(1, index).squeeze(1)
