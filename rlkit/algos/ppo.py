"""Proximal policy optimisation (Schulman et al., 2017), with action masks."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rlkit import checks, seeding
from rlkit.agents import ActorCriticAgent
from rlkit.algos import losses
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.returns import explained_variance, gae
from rlkit.algos.reward_scale import RewardScale
from rlkit.algos.rows import Rows
from rlkit.algos.schedules import Schedule, as_schedule, value_at
from rlkit.buffers import Array, Batch
from rlkit.errors import NonFiniteError, UsageError
from rlkit.system.resources import torch_threads


@dataclass(frozen=True)
class PPOSettings:
    """PPO. A schedule is a number, or linear:START:END:STEPS."""

    lr: Schedule = 1e-3
    """Adam's learning rate."""
    epochs: int = 4
    """Passes over each batch."""
    minibatch_size: int = 256
    """The most rows in one gradient step."""
    gamma: float = 0.99
    """Discount."""
    gae_lambda: float = 0.95
    """0 trusts the value function, 1 trusts the sampled returns."""
    clip_range: Schedule = 0.2
    """How far the probability ratio may leave 1 and still be rewarded."""
    entropy_coef: Schedule = 0.01
    """Weight of the entropy bonus."""
    value_coef: float = 0.5
    """Weight of the value's squared error."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this norm. inf turns that off."""
    target_kl: float | None = None
    """An update ends at the first minibatch whose approximate KL is above this."""
    normalize_advantages: bool = True
    """Give each batch's advantages mean 0 and spread 1."""
    normalize_rewards: bool = True
    """Divide rewards by the running size of the discounted return. Logs keep the env's own."""
    normalize_observations: bool | None = None
    """Standardise Box vectors. Default: on, unless the agent has a module of your own."""
    seed: int | None = None
    """Seed of the minibatch order. Default: the agent's."""

    def __post_init__(self) -> None:
        for check, names in (
            (as_schedule, ("lr", "clip_range", "entropy_coef")),
            (checks.count, ("epochs", "minibatch_size")),
            (checks.fraction, ("gamma", "gae_lambda")),
            (checks.number, ("value_coef",)),
            (checks.limit, ("max_grad_norm", "target_kl")),
            (checks.flag, ("normalize_advantages", "normalize_rewards", "normalize_observations")),
        ):
            checks.fields(self, check, *names)


class _Targets(NamedTuple):
    """For each row, what is fixed during an update."""

    log_prob: Tensor
    advantage: Tensor
    value: Tensor


class PPO:
    """`PPO(agent, lr=3e-4, epochs=10)` takes any field of `PPOSettings` as a keyword."""

    name = "ppo"

    def __init__(self, agent: ActorCriticAgent, **settings: Any) -> None:
        if not isinstance(agent, ActorCriticAgent):
            raise UsageError(f"PPO takes an ActorCriticAgent, not {agent!r}")
        checks.known("PPO setting", settings, [field.name for field in fields(PPOSettings)])
        given = PPOSettings(**settings)
        seed = agent.seed if given.seed is None else seeding.resolve_seed(given.seed)
        # A user's module may count on raw values, such as the zeros that mark padding.
        normalize = not agent.own_module if given.normalize_observations is None else given.normalize_observations
        self.settings = replace(given, seed=seed, normalize_observations=normalize)
        self.agent = agent
        self.steps = 0
        """The env steps learned from, which is the clock of the schedules."""
        self.updates = 0
        self._optimizer = ClippedAdam(agent, given.max_grad_norm)
        self._reward_scale = RewardScale(given.gamma)
        self._seed = seed

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a batch that the agent's present weights gathered."""
        if batch.lag:
            raise UsageError(f"PPO needs batches from its present weights, but this one has lag {batch.lag}.")
        now = {name: value_at(getattr(self.settings, name), self.steps) for name in ("lr", "clip_range", "entropy_coef")}
        if not batch.steps:
            return now
        rows = Rows(batch, self.agent.device)
        with torch_threads(self.agent.useful_threads):
            targets, explained = self._targets(batch, rows)
            stats = self._optimize(rows, targets, **now)
        if self.settings.normalize_observations:
            # Only now: until here the policy had to see its inputs as it did when it acted.
            self.agent.observe(rows.raw_observation, rows.valid)
        self.steps += batch.steps
        return stats | {"explained_variance": explained} | now

    def state_dict(self) -> dict[str, Tensor]:
        scale = self._reward_scale
        return {
            "steps": torch.tensor(self.steps),
            "updates": torch.tensor(self.updates),
            "reward_scale.sum_of_squares": torch.tensor(scale.sum_of_squares, dtype=torch.float64),
            "reward_scale.count": torch.tensor(scale.count),
            "reward_scale.running": torch.tensor(scale.running),
            **{f"adam.{name}.{key}": t for name, state in self._optimizer.state.items() for key, t in state.items()},
        }

    @torch.no_grad()
    def _targets(self, batch: Batch, rows: Rows) -> tuple[_Targets, float]:
        """Values and log-probabilities are worked out here in bulk, which keeps them out of the samplers."""
        settings = self.settings
        log_prob, value = rows.scored(self.agent, settings.minibatch_size)
        reward = self._reward_scale(batch) if settings.normalize_rewards else batch.reward
        flags = (batch.terminated, batch.truncated, batch.valid)
        advantage = gae(reward, value, *flags, settings.gamma, settings.gae_lambda).ravel()
        predicted = value[:-1].ravel()
        target = advantage + predicted
        if settings.normalize_advantages and batch.steps > 1:
            used = advantage[rows.valid]
            advantage = (advantage - used.mean()) / (used.std() + 1e-8)
        explained = explained_variance(predicted[rows.valid], target[rows.valid])
        return _Targets(log_prob, rows.tensor(advantage), rows.tensor(target)), explained

    def _optimize(
        self, rows: Rows, targets: _Targets, lr: float, clip_range: float, entropy_coef: float
    ) -> dict[str, float]:
        settings = self.settings
        generator = seeding.generator(self._seed, seeding.Stream.MINIBATCHES, self.steps)
        self._optimizer.prepare()
        figures: list[Tensor] = []
        log_ratios: list[Tensor] = []
        for picked in rows.minibatches(settings.epochs, settings.minibatch_size, generator):
            old_log_prob, advantage, target = (column.index_select(0, picked) for column in targets)
            log_prob, entropy, value = self.agent.score(*rows.take(picked))
            log_ratio = log_prob - old_log_prob
            log_ratios.append(log_ratio.detach())
            if settings.target_kl and figures and losses.approx_kl(log_ratios[-1]) > settings.target_kl:
                break
            policy_loss = losses.clipped_policy_loss(log_ratio, advantage, clip_range)
            value_loss, entropy = mse_loss(value, target), entropy.mean()
            loss = policy_loss.add(value_loss, alpha=settings.value_coef).sub(entropy, alpha=entropy_coef)
            grad_norm = self._optimizer.step(loss, lr)
            figures += [policy_loss.detach(), value_loss.detach(), entropy.detach(), grad_norm]
            self.updates += 1

        log_ratio = torch.cat(log_ratios)
        means = torch.stack(figures).view(-1, 4).mean(0).tolist()
        stats = dict(zip(("policy_loss", "value_loss", "entropy", "grad_norm"), means, strict=True))
        if broken := [name for name, value in stats.items() if not math.isfinite(value)]:
            raise NonFiniteError(
                f"NaN or infinite {', '.join(broken)} in the update after step {self.steps}. The weights are "
                "those from before the bad gradient. Check the model, the scale of the rewards, and lr."
            )
        return stats | {
            "approx_kl": float(losses.approx_kl(log_ratio)),
            "clip_fraction": float(losses.clip_fraction(log_ratio, clip_range)),
        }
