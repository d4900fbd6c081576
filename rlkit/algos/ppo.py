"""Proximal policy optimisation (Schulman et al., 2017), with action masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlkit.algos.minibatch import Minibatch
from rlkit.algos.objective import LossAndStats
from rlkit.algos.on_policy import OnPolicy, OnPolicySettings
from rlkit.algos.schedules import Linear, Schedule
from rlkit.errors import UsageError
from rlkit.settings import AUTO, Count, Limit


@dataclass(frozen=True)
class PPOSettings(OnPolicySettings):
    lr: Schedule = AUTO
    """Adam's learning rate. Default: 1e-3, or less by the network, falling to a tenth over planned_steps."""
    epochs: Count = AUTO
    """Passes over each batch. Default: 10, or 4 if cautious (see gamma)."""
    minibatch_size: Count = AUTO
    """The most steps in one gradient step. A recurrent agent takes whole sequences, and at least one.
    Default: 128, or 256 if cautious (see gamma)."""
    clip_range: Schedule = 0.2
    """How far the probability ratio may leave 1 and still be rewarded."""
    value_clip_range: Schedule | None = None
    """How far a value may move in one update and still learn. It is in the value's units: those of the
    normalised returns, or the env's own if normalize_rewards is off. Default: no clipping."""
    target_kl: Limit | None = None
    """An update ends at the first minibatch whose approximate KL is above this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_clip_range == 0:
            raise UsageError(
                "value_clip_range=0 would stop the value from learning. Leave it out for no clipping."
            )


class PPO(OnPolicy):
    """Proximal policy optimisation, with action masks.

    `PPO(agent, lr=1e-3, epochs=10)` takes any field of `PPOSettings` as a keyword.
    """

    name = "ppo"
    Settings = PPOSettings
    scheduled = ("clip_range", "value_clip_range", "entropy_coef")
    settings: PPOSettings
    clip_range: Tensor
    value_clip_range: Tensor

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        """A larger batch steadies the policy, but would leave a short run too few updates."""
        return {"horizon": 256} if steps and steps >= 100_000 else {}

    def defaults(self) -> dict[str, object]:
        small_steps, lr = self._needs_small_steps, 4e-4
        if not (small_steps or self.agent.own_module):
            # Adam moves every weight by a similar amount, so one step changes a wider network more.
            lr = 1e-3 * (64 / max([64, *(self.agent.settings.hidden or ())])) ** 0.5
        is_cautious = small_steps or self.agent.spec.is_turn_based
        return super().defaults() | {
            # At a constant rate, the best action in a rare state keeps flipping, and a few percent of final
            # policies get stuck in a loop. The rate ends above 0 so that a run can be extended.
            "lr": Linear(lr, lr / 10, self.planned_steps),
            "epochs": 4 if is_cautious else 10,
            "minibatch_size": 256 if is_cautious else 128,
        }

    def loss(self, minibatch: Minibatch) -> LossAndStats:
        """Returns the clipped surrogate loss plus the value loss, minus the entropy bonus."""
        log_prob, entropy, value = self.agent.score(
            minibatch.observation, minibatch.mask, minibatch.action, minibatch.past
        )
        weight, advantage = minibatch.weight, minibatch.advantage
        log_ratio = (log_prob - minibatch.old_log_prob) * weight.sign()  # 0 for padding
        ratio = log_ratio.exp()
        clipped = ratio.detach().clamp(1 - self.clip_range, 1 + self.clip_range)
        surrogate, bound = ratio * advantage, clipped * advantage
        policy_loss = -(weight * torch.where(surrogate <= bound, surrogate, bound)).mean()
        if self.settings.value_clip_range is not None:
            old_value, limit = minibatch.old_value, self.value_clip_range
            value = old_value + (value - old_value).clamp(-limit, limit)
        value_loss = (weight * (value - minibatch.target).square()).mean()
        entropy = (weight * entropy).mean()
        loss = policy_loss + self.settings.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (weight * (ratio - 1 - log_ratio)).mean(),
            "clip_fraction": (weight * (ratio != clipped)).mean(),
        }

    def _optimize(self) -> None:
        """Runs the epochs of minibatch steps. Only the `target_kl` check waits for the GPU."""
        objective, generator = self.objectives["loss"], self.generator()
        target_kl, first_update = self.settings.target_kl, self.updates
        for _ in range(self.settings.epochs):
            objective.clear_stats()  # the log shows the last epoch
            for minibatch in self.rollout.minibatches(generator):
                objective.backward(minibatch)
                if (
                    target_kl
                    and self.updates > first_update
                    and objective.pooled_stat("approx_kl") > target_kl
                ):
                    return
                objective.step(self.lr)
                self.updates += 1

    def _minibatch_size(self) -> int:
        return self.settings.minibatch_size
