"""What the algorithms that learn from a replay share."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rlkit import checks, seeding, unused
from rlkit.adapters import spaces
from rlkit.agents import NetworkAgent
from rlkit.algos import memory
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.base import checked_settings, checked_stats, learning
from rlkit.algos.rows import flat
from rlkit.algos.schedules import Schedule, as_fraction_schedule, as_schedule, learning_rate, value_at
from rlkit.buffers import Array, Batch, leaves, to_device
from rlkit.errors import DamagedCheckpoint, warn
from rlkit.models import train_mode
from rlkit.replay import Replay, ReplaySettings, Sample
from rlkit.system import ranks
from rlkit.system.user_code import NotesArguments

# Small minibatches are drawn many at a time, up to this many bytes.
_BLOCK_BYTES = 2**22
# What working out an n-step return takes for each of its steps, beside the action.
_WINDOW_BYTES = 64


@dataclass(frozen=True)
class OffPolicySettings(ReplaySettings):
    lr: Schedule = 1e-3
    """Adam's learning rate."""
    minibatch_size: int = 256
    """Steps in one gradient step."""
    replay_ratio: float = 256.0
    """Steps learned from for each step sampled. Over minibatch_size, it is the gradient steps for each."""
    learning_starts: int = 1000
    """Steps of random actions before any learning."""
    priority_beta: Schedule = 0.6
    """How much of the bias of priorities to undo, from 0 to 1."""
    max_grad_norm: float = 10.0
    """Gradients are scaled down to this norm. inf turns that off."""
    normalize_observations: bool = False
    """Standardise Box vectors."""
    seed: int | None = None
    """Seed of the draws from the replay. Default: the agent's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, as_schedule, "lr")
        checks.fields(self, as_fraction_schedule, "priority_beta")
        checks.fields(self, checks.count, "minibatch_size")
        checks.fields(self, checks.positive, "replay_ratio")
        checks.fields(self, checks.count_or_zero, "learning_starts")
        checks.fields(self, checks.limit, "max_grad_norm")
        checks.fields(self, checks.flag, "normalize_observations")
        checks.fields(self, checks.seed, "seed")

    def unused(self) -> dict[str, str]:
        reason = "unless prioritized is on. Turn that on"
        return unused.unless(self.prioritized, reason, "priority_alpha", "priority_beta")


class OffPolicy(NotesArguments, ABC):
    """Takes any field of its `Settings` as a keyword. `update` stores the batch and takes the gradient
    steps that the replay ratio has earned, so that ratio holds in every mode, whatever the batch's size.

    Several ranks all store each other's batches, and each draws its own minibatches.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[OffPolicySettings]]
    Agent: ClassVar[type[NetworkAgent]]
    fixed_for_a_run = "n_envs", "horizon", "ranks", "algo.compress"
    """The keys of a config that resuming cannot change."""

    def __init__(self, agent: Any, **settings: Any) -> None:
        self.agent, self.settings = agent, checked_settings(self, agent, settings)
        self.steps = self.updates = 0
        self._credit = 0.0
        """Steps that have been earned and not yet learned from."""
        memory.require_room_to_learn(agent, has_target=True)
        self._require_room_for_step(self.settings.minibatch_size)
        self._checked_rows = 0
        self.replay = Replay(agent.spec, self.settings, self._burn_in())
        self.checkpoint_bytes = self.replay.least_bytes
        # Moving it, even to where it is, lays an RNN's weights out again as cuDNN needs them.
        self.target = copy.deepcopy(agent).requires_grad_(False).to(agent.device)
        self.target.inputs = agent.inputs  # so that both see the same normalised values
        self._optimizers = self._make_optimizers()
        self._explore()

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from the replay, with this batch added, and give figures for the log."""
        settings, figures = self.settings, []
        own, batch = batch, Batch.joined(ranks.gathered(replace(batch, episodes=[])))
        if batch.steps:
            self._store(batch)
        if batch.steps and settings.normalize_observations:
            self.agent.observe([flat(leaf) for leaf in leaves(own.observation)], np.flatnonzero(own.valid))
        self.steps += batch.steps
        earning = min(batch.steps, max(0, self.steps - settings.learning_starts))
        self._credit += settings.replay_ratio * earning
        lr = learning_rate(settings.lr, self.steps)
        steps_a_unit = len(batch.valid) if self.replay.has_sequences else 1
        n_units = max(1, settings.minibatch_size // steps_a_unit)
        cost = n_units * steps_a_unit * ranks.count()
        if (count := int(self._credit // cost)) > 0:
            self._prepare()
            if (n_rows := n_units * (steps_a_unit + (self._burn_in() or 0))) != self._checked_rows:
                self._require_room_for_step(n_rows)  # again, now that the replay has taken its share
                self._checked_rows = n_rows
            seed = seeding.for_rank(settings.seed, ranks.own())
            generator = seeding.generator(seed, seeding.Stream.MINIBATCHES, self.steps)
            with learning(self.agent, batch):
                for sample in self._minibatches(count, n_units, generator):
                    self.updates += 1
                    self._credit -= cost
                    errors, latest = self._learn(sample, lr, generator)
                    figures.append(latest)
                    if settings.prioritized:
                        for drawn in ranks.gathered((sample.units, errors.numpy(force=True))):
                            self.replay.set_errors(*drawn)
            for network in (self.agent, self.target) if self.agent.has_users_layers else ():
                ranks.copy_from_first(network)  # each rank's batch norm has seen other minibatches
        names = sorted(set().union(*figures))
        stats = {name: _mean([each[name] for each in figures if name in each]) for name in names}
        return checked_stats(stats, self.steps) | self._explore() | {"lr": lr, "updates": self.updates}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "updates": self.updates,
            "credit": self._credit,
            "seed": self.settings.seed,
            "adam": {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()},
            "target": self.target.state_dict(),
            "replay": self.replay.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.updates, self._credit = state["steps"], state["updates"], state["credit"]
        self.settings = replace(self.settings, seed=state["seed"])
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state["adam"][name])
        self.target.load_state_dict(state["target"])
        try:
            self.replay.load_state_dict(state["replay"])
        except DamagedCheckpoint as error:
            warn(f"{error}, so the replay starts empty, and learning waits for learning_starts steps.")
            self.replay = Replay(self.agent.spec, self.settings, self._burn_in())
            self._credit = -self.settings.replay_ratio * self.settings.learning_starts
        self._explore()

    @abstractmethod
    def _make_optimizers(self) -> dict[str, ClippedAdam]: ...

    @abstractmethod
    def _learn(
        self, sample: Sample, lr: float, generator: np.random.Generator
    ) -> tuple[Tensor, dict[str, Any]]:
        """Take one gradient step. Gives each unit's error, and figures for the log."""

    @abstractmethod
    def _explore(self) -> dict[str, float]:
        """Tell the agent how to explore from here on, which reaches any sampler with its weights."""

    def _burn_in(self) -> int | None:
        return None

    def _store(self, batch: Batch) -> None:
        self.replay.append(batch)

    def _training_layers(self, part: int = 0) -> AbstractContextManager[None]:
        """For the passes that a gradient is taken of. Targets are worked out in eval mode."""
        if not self._layers_that_train:
            return nullcontext()
        seed = hash((self.settings.seed, ranks.own(), self.updates, part))
        return train_mode.training(self._layers_that_train, seed, self._device)

    def _drawn_bytes_a_row(self) -> int:
        spec = self.agent.spec
        observation, action = (
            sum(
                math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize
                for leaf in spaces.leaf_spaces(space)
            )
            for space in (spec.observation_space, spec.action_space)
        )
        return 2 * (observation + spec.mask_size) + int(self.settings.n_step) * (action + _WINDOW_BYTES)

    def _require_room_for_step(self, rows: int) -> None:
        drawn = {
            f"{rows:,} drawn steps, with n_step={self.settings.n_step:,}": rows * self._drawn_bytes_a_row()
        }
        memory.require_room_for_step(self.agent, rows, drawn)

    def _place(self, array: Array) -> Tensor:
        return to_device(array, self._device)

    def _prepare(self) -> None:
        self._device, self._layers_that_train = self.agent.device, self.agent.layers_that_train()
        have_moved = [optimizer.prepare() for optimizer in self._optimizers.values()]
        if any(have_moved):
            self._follow_weights()
        if not self.updates:
            self.target.load_state_dict(self.agent.state_dict())  # which may have been loaded meanwhile

    def _follow_weights(self) -> None:
        """Make anew whatever points at the weights' memory."""
        self.target.to(self._device)
        self._target_weights = [parameter.data for parameter in self.target.parameters()]
        self._weights = [parameter.data for parameter in self.agent.parameters()]

    def _can_learn_in_numpy(self) -> bool:
        """A backward pass by hand fills every gradient, so no weight may be frozen."""
        return self.agent.is_plain(self.Agent) and all(p.requires_grad for p in self.agent.parameters())

    def _move_target(self, share: float) -> None:
        torch._foreach_lerp_(self._target_weights, self._weights, share)
        if self.agent.has_users_layers:  # such as batch norm, whose statistics are averages already
            for theirs, ours in zip(self.target.buffers(), self.agent.buffers(), strict=True):
                theirs.copy_(ours)

    def _minibatches(self, count: int, size: int, generator: np.random.Generator) -> Iterator[Sample]:
        beta = value_at(self.settings.priority_beta, self.steps)
        bytes_each = size * self._drawn_bytes_a_row()
        # Each draw by priority has to see the errors of the one before.
        one_by_one = self.settings.prioritized or self.replay.has_sequences
        block = 1 if one_by_one else max(1, _BLOCK_BYTES // bytes_each)
        for done in range(0, count, block):
            n_drawn = size * min(block, count - done)
            if (drawn := self.replay.sample(n_drawn, generator, beta)) is None:
                return
            for start in range(0, n_drawn, size):
                yield drawn if n_drawn == size else _rows_of(drawn, slice(start, start + size))


def _rows_of(node: Any, rows: slice) -> Any:
    if isinstance(node, tuple):
        return type(node)(*(_rows_of(part, rows) for part in node))
    if isinstance(node, list):
        return [leaf[rows] for leaf in node]
    return None if node is None else node[rows]


def _mean(values: list[Any]) -> float:
    if isinstance(values[0], Tensor):
        return float(torch.stack(values).mean())
    return math.fsum(values) / len(values)
