"""Proximal policy optimisation (Schulman et al., 2017), with action masks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rlkit import checks
from rlkit.adapters import spaces
from rlkit.agents import ActorCriticAgent
from rlkit.agents.probes import training_effects
from rlkit.algos.base import Algo, AlgoSettings, checked_stats
from rlkit.algos.minibatch import Minibatch
from rlkit.algos.returns import explained_variance, gae
from rlkit.algos.reward_scale import RewardScale
from rlkit.algos.rollout import Rollout
from rlkit.algos.schedules import Linear, Schedule, as_schedule, value_at
from rlkit.buffers import Batch
from rlkit.errors import UsageError
from rlkit.models.inputs import IndexInput
from rlkit.system import ranks
from rlkit.system.arrays import as_float32, namespace
from rlkit.system.moments import Moments

# The cap on an importance weight, so that one stale action cannot rule a gradient.
_MOST_WEIGHT = 2.0


@dataclass(frozen=True)
class PPOSettings(AlgoSettings):
    """PPO. A schedule is a number, or linear:START:END:STEPS."""

    lr: Schedule | None = None  # type: ignore[assignment]
    """Adam's learning rate. Default: from 1e-3 or less, by the network, to a tenth over planned_steps."""
    epochs: int | None = None
    """Passes over each batch. Default: 10, or 4 for a table, a memory, images or a large network."""
    minibatch_size: int | None = None
    """The most rows in one gradient step. A recurrent agent takes whole columns, and at least one.
    Default: 128, or 256 where 4 epochs are."""
    gamma: float | None = None
    """Discount for a step, or for a unit of time if the env gives durations. Default: 0.995, or 0.99 where 4
    epochs are."""
    gae_lambda: float = 0.95
    """0 trusts the value function, 1 trusts the sampled returns."""
    clip_range: Schedule = 0.2
    """How far the probability ratio may leave 1 and still be rewarded."""
    entropy_coef: Schedule | None = None
    """Weight of the entropy bonus. Default: 0.01, or 0.02 where 4 epochs are; 0 with Box actions."""
    value_coef: float = 0.5
    """Weight of the value's squared error."""
    target_kl: float | None = None
    """An update ends at the first minibatch whose approximate KL is above this."""
    normalize_advantages: bool = True
    """Give each batch's advantages mean 0 and spread 1. Without a reward in it, they are not enlarged."""
    normalize_rewards: bool = True
    """Divide rewards by the running size of the discounted return. Logs keep the env's own."""
    normalize_observations: bool | None = None
    """Standardise Box observations. Default: on, unless the agent has a module of your own."""
    scale_actions: bool | None = None
    """Find the useful size of Box actions, however loose their bounds. Default: on, unless with model=."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, as_schedule, "clip_range", "entropy_coef")
        checks.fields(self, checks.count, "epochs", "minibatch_size")
        checks.fields(self, checks.fraction, "gamma", "gae_lambda")
        checks.fields(self, checks.number, "value_coef")
        checks.fields(self, checks.limit, "target_kl")
        checks.fields(self, checks.flag, "normalize_advantages", "normalize_rewards")
        checks.fields(self, checks.flag, "normalize_observations", "scale_actions")


class PPO(Algo):
    """`PPO(agent, lr=1e-3, epochs=10)` takes any field of `PPOSettings` as a keyword.

    Its minibatches also have `advantage`, the value's `target`, `old_log_prob` and `old_value`.
    """

    name = "ppo"
    Settings: ClassVar[type[PPOSettings]] = PPOSettings
    Agent = ActorCriticAgent
    adam_eps = 1e-5
    takes_tensors = True
    agent: ActorCriticAgent

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        """A larger batch steadies the policy, but would leave a short run too few updates."""
        return {"horizon": 256} if steps and steps >= 100_000 else {}

    def defaults(self) -> dict[str, Any]:
        agent: Any = self.agent
        # A table's rows share little, so more passes would only fit them to noise.
        is_table = all(isinstance(leaf, IndexInput) for leaf in agent.inputs)
        is_gentle = is_table or agent.is_large or agent.state_size
        lr, entropy_coef = (4e-4, 0.02) if is_gentle else (1e-3, 0.01)
        if not is_gentle:  # Adam moves every weight alike, so a step changes a wider network more
            lr = 4e-4 if agent.own_module else lr * (64 / max([64, *agent.settings.hidden])) ** 0.5
        return {
            # At a constant rate, a rare state's best action keeps flipping, and a few final policies in a
            # hundred walk in a circle. The rate ends above 0, so that a run can be extended.
            "lr": Linear(lr, lr / 10, self.planned_steps),
            "epochs": 4 if is_gentle else 10,
            "minibatch_size": 256 if is_gentle else 128,
            "gamma": 0.99 if is_gentle else 0.995,
            "entropy_coef": 0.0 if spaces.boxes(agent.spec.action_space) else entropy_coef,
            "normalize_observations": agent.normalizes_by_default,
            "scale_actions": agent.own_module != "model",
        }

    def __init__(self, agent: ActorCriticAgent, **settings: Any) -> None:
        super().__init__(agent, **settings)
        is_random, self._has_batch_norm = training_effects(agent)
        if is_random:
            raise UsageError(
                f"The agent has dropout, but {type(self).__name__} must score actions with the very network "
                "that chose them. Set its rate to 0, or call .eval() on a new module before passing it in. "
                "DQN, R2D1, DDPG, TD3, SAC and cloning can use dropout."
            )
        self._follow_settings()
        # The schedules' present values. As tensors they can change without a new graph.
        self.clip_range, self.entropy_coef = (torch.zeros((), dtype=torch.float32) for _ in range(2))

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, dict[str, Any]]:
        log_prob, entropy, value = self.agent.score(
            minibatch.observation, minibatch.mask, minibatch.action, minibatch.past
        )
        weight, advantage = minibatch.weight, minibatch.advantage
        log_ratio = (log_prob - minibatch.old_log_prob) * weight.sign()
        ratio = log_ratio.exp()
        clipped = ratio.detach().clamp(1 - self.clip_range, 1 + self.clip_range)
        surrogate, bound = ratio * advantage, clipped * advantage
        policy_loss = -(weight * torch.where(surrogate <= bound, surrogate, bound)).mean()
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

    def learn(self, batch: Batch) -> dict[str, float]:
        settings, rollout, objective = self.settings, self.rollout, self.objectives["loss"]
        if batch.lag and batch.log_prob is None:
            raise UsageError(f"PPO cannot correct for lag {batch.lag} without the batch's log_prob.")
        now = {name: value_at(getattr(settings, name), self.steps) for name in ("clip_range", "entropy_coef")}
        if not all(self._rank_steps):
            return now
        for name, present in now.items():
            setattr(self, name, getattr(self, name).to(self.agent.device).fill_(present))

        rollout.load(batch)
        log_prob, value = rollout.map(self._log_prob_and_value)
        advantage, target = self._advantages_and_targets(batch, log_prob[:-1], value)
        rollout.add(old_log_prob=log_prob[:-1], old_value=value[:-1], advantage=advantage, target=target)
        self._optimize()
        stats = checked_stats(objective.means() | objective.grad_norm(), self.steps)
        objective.forget()

        # Only now: until here the policy had to see its inputs as it did when it acted.
        if settings.normalize_observations:
            rollout.observe()
        if self._has_batch_norm:
            self._update_batch_norm()
        fit = explained_variance(rollout.of_valid_rows(value), rollout.of_valid_rows(target))
        return stats | {"explained_variance": fit} | now

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reward_scale": self._reward_scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._reward_scale.load_state_dict(state["reward_scale"])

    def _follow_settings(self) -> None:
        self.rollout = Rollout(self.agent, self.settings.minibatch_size)
        self._reward_scale = RewardScale(self.settings.gamma)

    def _start_again(self) -> None:
        self._reward_scale = RewardScale(self.settings.gamma)

    def _optimize(self) -> None:
        """Nothing here waits for a GPU, unless there is a target KL to compare with."""
        settings, objective, generator = self.settings, self.objectives["loss"], self.generator()
        first_update = self.updates
        for _ in range(settings.epochs):
            objective.forget()  # the log is of the last epoch
            minibatches = self.rollout.minibatches(generator)
            # A rank that has fewer valid rows than another sits the last steps out.
            for number in range(max(ranks.gathered(len(minibatches)))):
                minibatch = minibatches[number] if number < len(minibatches) else []
                objective.backward(minibatch)
                if settings.target_kl and self.updates > first_update:
                    kl = float(objective.latest("approx_kl", max(1, len(minibatch))))
                    if np.mean(ranks.gathered(kl)) > settings.target_kl:
                        return
                objective.step(self.lr, sum(draw.steps for draw in minibatch))
                self.updates += 1

    def _log_prob_and_value(self, minibatch: Minibatch) -> tuple[Tensor, Tensor]:
        log_prob, _, value = self.agent.score(
            minibatch.observation, minibatch.mask, minibatch.action, minibatch.past
        )
        return log_prob, value

    def _update_batch_norm(self) -> None:
        """It learns on its running statistics, as it acts, and they follow the batch afterwards."""
        with torch.no_grad(), self.training_layers():
            for draws in self.rollout.minibatches(self.generator()):
                for minibatch in self.rollout.tensors(draws):
                    self._log_prob_and_value(minibatch)
        ranks.copy_from_first(self.agent)

    def _advantages_and_targets(self, batch: Batch, log_prob: Any, value: Any) -> tuple[Any, Any]:
        """Under lag this is the decoupled objective (Hilton et al., 2022): the ratio is clipped around the
        present policy, and each advantage is weighted by how much likelier that makes the action."""
        settings, xp = self.settings, namespace(value)
        reward = self._reward_scale(batch) if settings.normalize_rewards else batch.reward
        weight = trust = None
        if batch.lag and batch.log_prob is not None:
            weight = xp.where(batch.valid, xp.exp(log_prob - batch.log_prob), 0).clip(max=_MOST_WEIGHT)
            trust = weight.clip(max=1)
        flags = (batch.terminated, batch.truncated, batch.valid)
        advantage = gae(reward, value, *flags, batch.discount(settings.gamma), settings.gae_lambda, trust)
        target = value[:-1] + (advantage if trust is None else trust * advantage)
        if settings.normalize_advantages:
            advantage = self._normalized(advantage, reward)
        return advantage if weight is None else weight * advantage, target

    def _normalized(self, advantage: Any, reward: Any) -> Any:
        """Without any reward, small advantages are the value's own noise. Blown up, that would settle the
        policy on a few actions before it has found a sparse reward."""
        used = Moments.joined(ranks.gathered(Moments.of(self.rollout.of_valid_rows(advantage))))
        if used.n < 2:
            return advantage
        spread = used.variance**0.5 + 1e-8
        if self.settings.normalize_rewards:  # which gives "small" a meaning
            is_paid = sum(ranks.gathered(self.rollout.of_valid_rows(reward).any()))
            spread = namespace(advantage).where(is_paid > 0, spread, spread.clip(1))
        return (advantage - as_float32(used.mean)) / as_float32(spread)
