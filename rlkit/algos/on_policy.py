"""What PPO and A2C share: advantages, value targets and normalisers."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit.adapters import spaces
from rlkit.agents import ActorCriticAgent
from rlkit.agents.probes import training_effects
from rlkit.algos.base import Algo, AlgoSettings, checked_stats
from rlkit.algos.minibatch import Minibatch
from rlkit.algos.normalization import normalizes_by_default
from rlkit.algos.returns import explained_variance, gae
from rlkit.algos.reward_statistics import RewardScale
from rlkit.algos.rollout import Rollout
from rlkit.algos.schedules import Schedule, value_at
from rlkit.buffers import Array, Batch
from rlkit.buffers.arrays import Values, as_float32, namespace
from rlkit.errors import UsageError
from rlkit.models.inputs import IndexInput
from rlkit.settings import AUTO, Fraction, NonNegative

# The cap on an importance weight, so that one stale action cannot dominate a gradient.
_MAX_IMPORTANCE_WEIGHT = 2.0


@dataclass(frozen=True)
class OnPolicySettings(AlgoSettings):
    gamma: Fraction = AUTO
    """Discount for a step, or for a unit of time if the env gives durations. Default: 0.995. The cautious
    default is 0.99, and applies if the agent is recurrent or large, has only discrete observations, or plays
    a turn-based game. In a game whose agents act at once it is 0.95."""
    gae_lambda: Fraction = AUTO
    """0 trusts the value function, 1 trusts the sampled returns. Default: 0.95, or 0.7 in a turn-based
    game."""
    entropy_coef: Schedule = AUTO
    """Weight of the entropy bonus. Default: 0.01, 0.02 if cautious (see gamma), and 0.2 in a turn-based
    game. 0 with Box actions."""
    value_coef: NonNegative = 0.5
    """Weight of the value's squared error."""
    normalize_advantages: bool = True
    """Standardise each batch's advantages. If a batch has no reward, they are not scaled up."""
    normalize_rewards: bool = True
    """Divide rewards by the running size of the discounted return. Logs keep the env's own."""
    normalize_observations: bool = AUTO
    """Standardise Box observations. Default: on, unless the agent has a module of your own."""
    scale_actions: bool = AUTO
    """Find the useful size of Box actions, however loose their bounds. Default: on, unless with model=."""


class OnPolicy(Algo):
    """The base class of PPO and A2C.

    Its minibatches also have `advantage`, the value `target`, `old_log_prob` and `old_value`.
    """

    Agent = ActorCriticAgent
    adam_eps = 1e-5
    takes_tensors = True
    scheduled: ClassVar[tuple[str, ...]] = ("entropy_coef",)
    """Settings whose current values are kept as tensor attributes, so that a change needs no new graph."""
    agent: ActorCriticAgent
    settings: OnPolicySettings
    entropy_coef: Tensor

    def __init__(self, agent: ActorCriticAgent, **settings: Any) -> None:
        super().__init__(agent, **settings)
        is_random, self._has_batch_norm = training_effects(agent)
        if is_random:
            raise UsageError(
                f"The agent has dropout, but {type(self).__name__} must score actions with the very network "
                "that chose them. Set its rate to 0, or call .eval() on a new module before passing it in. "
                "DQN, R2D1, DDPG, TD3, SAC and cloning can use dropout."
            )
        self._apply_settings()
        for name in self.scheduled:
            setattr(self, name, torch.zeros((), dtype=torch.float32))

    def defaults(self) -> dict[str, object]:
        # Self-play forgets the lines that it stops playing, and the other seats make its returns noisy.
        is_turn_based = self.agent.spec.is_turn_based
        is_cautious = self._needs_small_steps or is_turn_based
        entropy_coef = 0.2 if is_turn_based else 0.02 if is_cautious else 0.01
        # Where agents act at once, the later rewards owe more to the others than to one agent's action.
        is_simultaneous = self.agent.spec.game and not is_turn_based
        return {
            "gae_lambda": 0.7 if is_turn_based else 0.95,
            "gamma": 0.95 if is_simultaneous else 0.99 if is_cautious else 0.995,
            "entropy_coef": 0.0 if spaces.boxes(self.agent.spec.action_space) else entropy_coef,
            "normalize_observations": normalizes_by_default(self.agent),
            "scale_actions": self.agent.own_module != "model",
        }

    def learn(self, batch: Batch) -> dict[str, float]:
        settings, rollout, objective = self.settings, self.rollout, self.objectives["loss"]
        if batch.lag and batch.log_prob is None:
            raise UsageError(
                f"{type(self).__name__} cannot correct for lag {batch.lag} without the batch's log_prob."
            )
        schedules = {name: getattr(settings, name) for name in self.scheduled}
        scheduled = {name: value_at(each, self.steps) for name, each in schedules.items() if each is not None}
        if self._is_batch_empty:
            return scheduled
        for name, current in scheduled.items():
            setattr(self, name, getattr(self, name).to(self.agent.device).fill_(current))

        rollout.load(batch)
        log_prob, value = rollout.map(self._log_prob_and_value)
        advantage, target = self._advantages_and_targets(batch, log_prob[:-1], value)
        rollout.add(old_log_prob=log_prob[:-1], old_value=value[:-1], advantage=advantage, target=target)
        self._optimize()
        # Checked here, so that a NaN is reported before it can reach the normalisers.
        stats = checked_stats(objective.means() | objective.grad_norm(), self.steps)
        objective.clear_stats()

        # The normalisers are updated last, so that learning sees the same inputs as acting did.
        if settings.normalize_observations:
            rollout.observe()
        if self._has_batch_norm:
            self._update_batch_norm()
        fit = explained_variance(rollout.valid_steps(value), rollout.valid_steps(target))
        return stats | {"explained_variance": fit} | scheduled

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reward_scale": self._reward_scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._reward_scale.load_state_dict(state["reward_scale"])
        self.note_value_units()

    def note_value_units(self) -> None:
        self.agent.set_value_units(self._reward_scale.scale if self.settings.normalize_rewards else 1.0)

    @abstractmethod
    def _optimize(self) -> None:
        """Takes the gradient steps for the batch in `rollout`."""

    @abstractmethod
    def _minibatch_size(self) -> int: ...

    @property
    def _needs_small_steps(self) -> bool:
        """Tabular policies fit noise quickly, because states share little. So do large and recurrent ones."""
        is_table = all(isinstance(leaf, IndexInput) for leaf in self.agent.inputs)
        return bool(is_table or self.agent.is_large or self.agent.state_size)

    def _apply_settings(self) -> None:
        self.rollout = Rollout(self.agent, self._minibatch_size())
        self._reset_experience()

    def _reset_experience(self) -> None:
        self._reward_scale = RewardScale(self.settings.gamma)

    def _log_prob_and_value(self, minibatch: Minibatch) -> tuple[Tensor, Tensor]:
        log_prob, _, value = self.agent.score(
            minibatch.observation, minibatch.mask, minibatch.action, minibatch.past
        )
        return log_prob, value

    def _update_batch_norm(self) -> None:
        """Batch norm uses its running statistics in acting and in learning, so they are updated here."""
        with torch.no_grad(), self.training_layers():
            for microbatches in self.rollout.minibatches(self.generator()):
                for minibatch in self.rollout.tensors(microbatches):
                    self._log_prob_and_value(minibatch)

    def _advantages_and_targets(self, batch: Batch, log_prob: Array, value: Array) -> tuple[Array, Array]:
        """Returns the advantages and value targets [T, B], from `log_prob` [T, B] and `value` [T + 1, B].

        With policy lag this is the decoupled objective (Hilton et al., 2022): the ratio is clipped around the
        current policy, and each advantage is multiplied by its action's importance weight.
        """
        settings, xp = self.settings, namespace(value)
        reward = self._reward_scale(batch) if settings.normalize_rewards else batch.reward
        weight = trust = None
        if batch.lag and batch.log_prob is not None:
            weight = xp.where(batch.valid, xp.exp(log_prob - batch.log_prob), 0).clip(
                max=_MAX_IMPORTANCE_WEIGHT
            )
            trust = weight.clip(max=1)
        flags = (batch.terminated, batch.truncated, batch.valid)
        advantage = gae(reward, value, *flags, batch.discount(settings.gamma), settings.gae_lambda, trust)
        target = value[:-1] + (advantage if trust is None else trust * advantage)
        if settings.normalize_advantages:
            advantage = self._normalized(advantage, reward)
        return advantage if weight is None else weight * advantage, target

    def _normalized(self, advantage: Values, reward: Values) -> Any:
        """Standardises the advantages, but never scales them up in a batch without rewards.

        Such advantages are only noise from the value function. Scaled up, they would collapse the policy onto
        a few actions before it finds a sparse reward.
        """
        moments = self.rollout.moments(advantage)
        if moments.n < 2:
            return advantage
        std = moments.variance**0.5 + 1e-8
        if self.settings.normalize_rewards:  # only then does "small" have a meaning
            std = namespace(advantage).where(self.rollout.has_any(reward), std, std.clip(1))
        return (advantage - as_float32(moments.mean)) / as_float32(std)
