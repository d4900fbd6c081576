"""Proximal policy optimisation (Schulman et al., 2017), with action masks."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlkit import checks, seeding
from rlkit.agents import ActorCriticAgent
from rlkit.agents.numpy_agent import NumpyAgent
from rlkit.algos import losses
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.returns import explained_variance, gae
from rlkit.algos.reward_scale import RewardScale
from rlkit.algos.rows import Rows
from rlkit.algos.schedules import Schedule, as_schedule, value_at
from rlkit.buffers import Batch
from rlkit.errors import NonFiniteError, UsageError
from rlkit.system.resources import torch_threads


@dataclass(frozen=True)
class PPOSettings:
    """PPO. A schedule is a number, or linear:START:END:STEPS."""

    lr: Schedule = 3e-4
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
    entropy_coef: Schedule | None = None
    """Weight of the entropy bonus. Default: 0.02, or 0 for Box actions, whose entropy has no ceiling."""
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
            (checks.seed, ("seed",)),
            (checks.number, ("value_coef",)),
            (checks.limit, ("max_grad_norm", "target_kl")),
            (checks.flag, ("normalize_advantages", "normalize_rewards", "normalize_observations")),
        ):
            checks.fields(self, check, *names)


class _Targets(NamedTuple):
    """For each row, what is fixed during an update."""

    log_prob: Any
    advantage: Any
    value: Any


class PPO:
    """`PPO(agent, lr=1e-3, epochs=10)` takes any field of `PPOSettings` as a keyword."""

    name = "ppo"

    def __init__(self, agent: ActorCriticAgent, **settings: Any) -> None:
        if not isinstance(agent, ActorCriticAgent):
            raise UsageError(f"PPO takes an ActorCriticAgent, not {agent!r}")
        checks.known("PPO setting", settings, [field.name for field in fields(PPOSettings)])
        given = PPOSettings(**settings)
        seed = agent.seed if given.seed is None else given.seed
        # A user's module may count on raw values, such as the zeros that mark padding.
        normalize = (
            not agent.own_module if given.normalize_observations is None else given.normalize_observations
        )
        entropy_coef = given.entropy_coef
        if entropy_coef is None:
            entropy_coef = 0.0 if isinstance(agent.spec.action_space, Box) else 0.02
        self.settings = replace(given, seed=seed, normalize_observations=normalize, entropy_coef=entropy_coef)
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
        now = {
            name: value_at(getattr(self.settings, name), self.steps)
            for name in ("lr", "clip_range", "entropy_coef")
        }
        if not batch.steps:
            return now
        self._optimizer.prepare()
        # The twin's backward pass is written by hand, for the case that every weight learns.
        twin = self.agent.in_numpy() if all(p.requires_grad for p in self.agent.parameters()) else None
        rows = Rows(batch, None if twin else self.agent.device)
        with torch_threads(self.agent.useful_threads), np.errstate(all="ignore"):
            targets, explained = self._targets(batch, rows, twin or self.agent)
            stats = self._optimize(rows, targets, twin, **now)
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
            **{f"adam.{name}": tensor for name, tensor in self._optimizer.state_dict().items()},
        }

    @torch.no_grad()
    def _targets(
        self, batch: Batch, rows: Rows, network: ActorCriticAgent | NumpyAgent
    ) -> tuple[_Targets, float]:
        """Values and log-probabilities are worked out here in bulk, which keeps them out of the samplers."""
        settings = self.settings
        log_prob, value = rows.scored(network.score, settings.minibatch_size)
        reward = self._reward_scale(batch) if settings.normalize_rewards else batch.reward
        flags = (batch.terminated, batch.truncated, batch.valid)
        advantage = gae(reward, value, *flags, settings.gamma, settings.gae_lambda).ravel()
        predicted = value[:-1].ravel()
        target = advantage + predicted
        if settings.normalize_advantages and batch.steps > 1:
            used = advantage[rows.valid]
            advantage = (advantage - used.mean()) / (used.std() + 1e-8)
        explained = explained_variance(predicted[rows.valid], target[rows.valid])
        return _Targets(*map(rows.place, (log_prob, advantage, target))), explained

    def _optimize(
        self,
        rows: Rows,
        targets: _Targets,
        twin: NumpyAgent | None,
        lr: float,
        clip_range: float,
        entropy_coef: float,
    ) -> dict[str, float]:
        settings, score = self.settings, (twin or self.agent).score
        generator = seeding.generator(self._seed, seeding.Stream.MINIBATCHES, self.steps)
        grad_norms: list[Any] = []
        for _ in range(settings.epochs):
            seen: list[tuple[Any, ...]] = []
            for picked in rows.minibatches(settings.minibatch_size, generator):
                old_log_prob, advantage, target = (rows.pick(column, picked) for column in targets)
                log_prob, entropy, value = score(*rows.take(picked))
                log_ratio, error = log_prob - old_log_prob, value - target
                seen.append((log_ratio, advantage, error, entropy))
                if (
                    settings.target_kl
                    and grad_norms
                    and losses.approx_kl(torch.as_tensor(log_ratio)) > settings.target_kl
                ):
                    return self._stats(seen, grad_norms, clip_range)
                if twin:
                    at_log_prob = losses.clipped_policy_gradient(log_ratio, advantage, clip_range)
                    twin.backward(
                        at_log_prob,
                        -entropy_coef / len(picked),
                        error * (2 * settings.value_coef / len(picked)),
                    )
                else:
                    loss = losses.clipped_policy_loss(log_ratio, advantage, clip_range)
                    (
                        loss + settings.value_coef * error.square().mean() - entropy_coef * entropy.mean()
                    ).backward()
                grad_norms.append(self._optimizer.step(lr))
                self.updates += 1
        return self._stats(seen, grad_norms, clip_range)

    @torch.no_grad()
    def _stats(
        self, seen: list[tuple[Any, ...]], grad_norms: list[Any], clip_range: float
    ) -> dict[str, float]:
        """Over the rows of the last epoch, each as it was just before its gradient step."""
        log_ratio, advantage, error, entropy = (
            torch.cat(list(map(torch.as_tensor, c))) for c in zip(*seen, strict=True)
        )
        stats = {
            "policy_loss": float(losses.clipped_policy_loss(log_ratio, advantage, clip_range)),
            "value_loss": float(error.square().mean()),
            "entropy": float(entropy.mean()),
            "approx_kl": float(losses.approx_kl(log_ratio)),
            "clip_fraction": float(losses.clip_fraction(log_ratio, clip_range)),
            "grad_norm": float(sum(grad_norms)) / len(grad_norms),
        }
        if broken := [name for name, value in stats.items() if not math.isfinite(value)]:
            raise NonFiniteError(
                f"NaN or infinite {', '.join(broken)} in the update after step {self.steps}. "
                "No such gradient has reached the weights. Check the model, the rewards' size and lr."
            )
        return stats
