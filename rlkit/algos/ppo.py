"""Proximal policy optimisation (Schulman et al., 2017), with action masks."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rlkit import checks, seeding
from rlkit.adapters import spaces
from rlkit.agents import ActorCriticAgent
from rlkit.agents.probes import training_effects
from rlkit.algos import losses, memory
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.base import checked_settings, checked_stats, learning
from rlkit.algos.ppo_gradients import ByAutograd, ByHand, Gradient, in_microbatches
from rlkit.algos.returns import explained_variance, gae
from rlkit.algos.reward_scale import RewardScale
from rlkit.algos.rows import Rows, Sequences
from rlkit.algos.schedules import Linear, Schedule, as_schedule, learning_rate, value_at
from rlkit.buffers import Array, Batch
from rlkit.errors import UsageError
from rlkit.system import ranks
from rlkit.system.moments import Moments
from rlkit.system.user_code import NotesArguments

# The cap on an importance weight, so that one stale action cannot rule a gradient.
_MOST_WEIGHT = 2.0


@dataclass(frozen=True)
class PPOSettings:
    """PPO. A schedule is a number, or linear:START:END:STEPS."""

    lr: Schedule = 3e-4
    """Adam's learning rate. With --steps, the command line's default falls from 4e-4 to 4e-5 over them."""
    epochs: int = 4
    """Passes over each batch."""
    minibatch_size: int = 256
    """The most rows in one gradient step. A recurrent agent takes whole columns, and at least one."""
    gamma: float = 0.99
    """Discount for a step, or for a unit of time if the env gives durations."""
    gae_lambda: float = 0.95
    """0 trusts the value function, 1 trusts the sampled returns."""
    clip_range: Schedule = 0.2
    """How far the probability ratio may leave 1 and still be rewarded."""
    entropy_coef: Schedule | None = None
    """Weight of the entropy bonus. Default: 0.02, or 0 with Box actions, whose entropy has no ceiling."""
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
    compile: bool = False
    """Use torch.compile on the loss. The built-in perceptron on a CPU is faster without, and ignores it."""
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
            (checks.flag, ("normalize_advantages", "normalize_rewards", "normalize_observations", "compile")),
        ):
            checks.fields(self, check, *names)

    def unused(self) -> dict[str, str]:
        return {}


class PPO(NotesArguments):
    """`PPO(agent, lr=1e-3, epochs=10)` takes any field of `PPOSettings` as a keyword."""

    name = "ppo"
    Settings: ClassVar[type[PPOSettings]] = PPOSettings
    Agent = ActorCriticAgent

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        """The config of a run of this length, where it differs from the defaults in Python."""
        # At a constant rate, a rare state's best action keeps flipping, and a few final policies in a
        # hundred walk in a circle. The rate ends above 0, so that a run can be extended.
        return {"algo": {"lr": Linear(4e-4, 4e-5, steps)}} if steps else {}

    def __init__(self, agent: ActorCriticAgent, **settings: Any) -> None:
        given = checked_settings(self, agent, settings)
        memory.require_room_to_learn(agent, has_target=False)
        effects = training_effects(agent)
        if effects.is_random:
            raise UsageError(
                f"The agent has dropout, but {type(self).__name__} must score actions with the very network "
                "that chose them. Set its rate to 0, or call .eval() on a new module before passing it in. "
                "DQN, R2D1, DDPG, TD3, SAC and cloning can use dropout."
            )
        self._has_batch_norm = effects.keeps_statistics
        self._rows_at_once: dict[tuple[Any, ...], int] = {}
        # A user's module may count on raw values, such as the zeros that mark padding.
        normalize = (
            not agent.own_module if given.normalize_observations is None else given.normalize_observations
        )
        entropy_coef = given.entropy_coef
        if entropy_coef is None:
            entropy_coef = 0.0 if spaces.boxes(agent.spec.action_space) else 0.02
        self.settings: Any = replace(given, normalize_observations=normalize, entropy_coef=entropy_coef)
        self.agent = agent
        self.steps = 0
        """The env steps learned from, which is the clock of the schedules."""
        self.updates = 0
        self._optimizer = ClippedAdam(agent, given.max_grad_norm)
        self._by_autograd = ByAutograd(agent, self._optimizer, given.compile)
        self._reward_scale = RewardScale(given.gamma)
        self._seed = given.seed

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a batch, and give figures for the log."""
        if batch.lag and batch.log_prob is None:
            raise UsageError(f"PPO cannot correct for lag {batch.lag} without the batch's log_prob.")
        now = {"lr": learning_rate(self.settings.lr, self.steps)}
        now |= {
            name: value_at(getattr(self.settings, name), self.steps)
            for name in ("clip_range", "entropy_coef")
        }
        steps = ranks.gathered(batch.steps)
        if not all(steps):
            self.steps += sum(steps)
            return now
        self._optimizer.prepare()
        # The twin's backward pass is written by hand, for the case that every weight learns.
        twin = self.agent.in_numpy() if all(p.requires_grad for p in self.agent.parameters()) else None
        method = ByHand(twin, self._optimizer) if twin else self._by_autograd
        rows = self._rows(batch, None if twin else self.agent.device)
        with learning(self.agent, batch):
            with torch.no_grad():
                log_prob, value = rows.scored((twin or self.agent).score)
            advantage, target = self._advantages_and_targets(batch, log_prob, value)
            columns = [rows.place(column.ravel()) for column in (log_prob, advantage, target)]
            coefficients = now["clip_range"], self.settings.value_coef, now["entropy_coef"]
            gradient = in_microbatches(method.for_batch(rows, columns, coefficients), rows, self._optimizer)
            stats = self._stats(*self._optimize(rows, gradient, now["lr"]), now["clip_range"])
        stats["explained_variance"] = explained_variance(value[:-1][batch.valid], target[batch.valid])
        stats = checked_stats(stats, self.steps)
        # Only now: until here the policy had to see its inputs as it did when it acted.
        if self.settings.normalize_observations:
            self.agent.observe(rows.raw_observation, rows.valid, rows.raw_mask)
        if self._has_batch_norm:
            self._update_batch_norm(batch, rows)
        self.steps += sum(steps)
        return stats | now

    def state_dict(self) -> dict[str, Any]:
        counters = {"steps": self.steps, "updates": self.updates, "seed": self._seed}
        return counters | {
            "adam": self._optimizer.state_dict(),
            "reward_scale": self._reward_scale.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.updates, self._seed = state["steps"], state["updates"], state["seed"]
        self.settings = replace(self.settings, seed=self._seed)
        self._optimizer.load_state_dict(state["adam"])
        self._reward_scale.load_state_dict(state["reward_scale"])

    def _rows(self, batch: Batch, device: torch.device | None) -> Rows:
        agent, size = self.agent, self.settings.minibatch_size
        if (key := (batch.valid.shape, size, agent.device)) not in self._rows_at_once:
            least = len(batch.valid) if agent.state_size else 1
            self._rows_at_once[key] = memory.rows_at_once(agent, min(size, batch.valid.size), least)
        at_once = self._rows_at_once[key]
        return (
            Sequences(batch, agent, size, at_once) if agent.state_size else Rows(batch, device, size, at_once)
        )

    def _update_batch_norm(self, batch: Batch, rows: Rows) -> None:
        """It learns on its running statistics, as it acts, and they follow the batch afterwards."""
        generator = seeding.generator(self._seed, seeding.Stream.MINIBATCHES, self.steps)
        with learning(self.agent, batch), torch.no_grad(), self.agent.training_layers(self._seed):
            for picked in rows.minibatches(generator):
                for padded, _, _, past in map(rows.padded, rows.microbatches(picked)):
                    self.agent.score(*rows.take(padded), past)
        ranks.copy_from_first(self.agent)

    def _advantages_and_targets(self, batch: Batch, log_prob: Array, value: Array) -> tuple[Array, Array]:
        """Under lag this is the decoupled objective (Hilton et al., 2022): the ratio is clipped around the
        present policy, and each advantage is weighted by how much likelier that makes the action."""
        settings = self.settings
        reward = self._reward_scale(batch) if settings.normalize_rewards else batch.reward
        weight = trust = None
        if batch.lag and batch.log_prob is not None:
            weight = np.where(batch.valid, np.exp(log_prob - batch.log_prob), 0).clip(max=_MOST_WEIGHT)
            trust = weight.clip(max=1)
        flags = (batch.terminated, batch.truncated, batch.valid)
        advantage = gae(reward, value, *flags, batch.discount(settings.gamma), settings.gae_lambda, trust)
        target = value[:-1] + (advantage if trust is None else trust * advantage)
        if settings.normalize_advantages:
            used = Moments.joined(ranks.gathered(Moments.of(advantage[batch.valid])))
            if used.n > 1:
                advantage = (advantage - float(used.mean)) / (math.sqrt(used.variance) + 1e-8)
        return advantage if weight is None else weight * advantage, target

    def _optimize(self, rows: Rows, gradient: Gradient, lr: float) -> tuple[list[Tensor], list[Any]]:
        """The figures of the last epoch's rows, and every step's gradient norm.

        Nothing here waits for a GPU, unless there is a target KL to compare with.
        """
        settings = self.settings
        generator = seeding.generator(self._seed, seeding.Stream.MINIBATCHES, self.steps)
        grad_norms: list[Any] = []
        for _ in range(settings.epochs):
            figures, minibatches = [], rows.minibatches(generator)
            # A rank that has fewer valid rows than another sits the last steps out.
            for number in range(max(ranks.gathered(len(minibatches)))):
                if takes_part := number < len(minibatches):
                    figures.append(gradient(minibatches[number]))
                if settings.target_kl and grad_norms and _mean_kl(figures[-1][0]) > settings.target_kl:
                    return figures, grad_norms
                grad_norms.append(self._optimizer.step(lr, takes_part and rows.steps_in(minibatches[number])))
                self.updates += 1
        return figures, grad_norms

    def _stats(self, figures: list[Tensor], grad_norms: list[Any], clip_range: float) -> dict[str, float]:
        log_ratio, advantage, error, entropy = torch.cat(figures, 1).cpu()
        return {
            "policy_loss": float(losses.clipped_policy_loss(log_ratio, advantage, clip_range).mean()),
            "value_loss": float(error.square().mean()),
            "entropy": float(entropy.mean()),
            "approx_kl": float(losses.approx_kl(log_ratio)),
            "clip_fraction": float(losses.clip_fraction(log_ratio, clip_range)),
            "grad_norm": float(sum(grad_norms)) / len(grad_norms),
        }


def _mean_kl(log_ratio: Tensor) -> float:
    return float(np.mean(ranks.gathered(float(losses.approx_kl(log_ratio)))))
