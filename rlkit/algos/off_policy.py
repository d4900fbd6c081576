"""What the algorithms that learn from a replay share."""

import copy
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rlkit import distributed, private_apis, seeding
from rlkit.adapters import EnvSpec, spaces
from rlkit.agents import NetworkAgent
from rlkit.agents.base import structure_of
from rlkit.agents.probes import bytes_per_sample
from rlkit.algos import memory
from rlkit.algos.base import Algo, AlgoSettings
from rlkit.algos.minibatch import Microbatch, Source
from rlkit.algos.normalization import observe
from rlkit.algos.objective import PRIORITY, Objective
from rlkit.algos.reward_statistics import RewardSize
from rlkit.algos.schedules import FractionSchedule, Schedule, value_at
from rlkit.buffers import Array, Batch
from rlkit.buffers.arrays import to_host
from rlkit.capture import map_nested
from rlkit.errors import DamagedCheckpoint, UsageError, warn
from rlkit.replay import Replay, ReplaySettings, Sample
from rlkit.replay.ring import placed
from rlkit.replay.storage import IF_PRIORITIZED
from rlkit.settings import (
    AUTO,
    Count,
    CountOrZero,
    Limit,
    Positive,
)

# Small minibatches are drawn many at a time, up to this many bytes; and from a replay on a GPU, this many.
_BLOCK_BYTES, _GPU_BLOCK_BYTES = 2**22, 2**26
# More gradient steps than this for one batch mean settings that were made for a few envs.
_MANY_GRADIENT_STEPS = 10_000
# What working out an n-step return takes for each of its steps, beside the action.
_WINDOW_BYTES = 64


@dataclass(frozen=True)
class OffPolicySettings(ReplaySettings, AlgoSettings):
    lr: Schedule = 1e-3
    max_grad_norm: Limit = 10.0
    minibatch_size: Count = 256
    """Steps in one gradient step."""
    replay_ratio: Positive = 256.0
    """Steps learned from for each step sampled. Over minibatch_size, it is the gradient steps for each."""
    learning_starts: CountOrZero = 1000
    """Steps of random actions before any learning."""
    priority_beta: Annotated[FractionSchedule, IF_PRIORITIZED] = 0.6
    """How much of the bias of priorities to undo, from 0 to 1."""
    normalize_observations: bool = AUTO
    """Standardise Box observations. Default: on, unless the agent has a module of your own."""
    normalize_rewards: bool = AUTO
    """Divide rewards by their mean size. Default: on, unless you give a setting in the reward's units."""


class OffPolicy(Algo):
    """Takes any field of its `Settings` as a keyword. `update` stores the batch and takes the gradient
    steps that the replay ratio has earned, so that ratio holds in every mode, whatever the batch's size.

    In a minibatch, `reward` is the discounted sum over `n_step` steps, `next_observation` follows those, and
    `discount` is what its value is worth: 0 after a termination.

    Several ranks all store each other's batches, and each draws its own minibatches.
    """

    Settings: ClassVar[type[OffPolicySettings]]
    takes_tensors = True
    settings: OffPolicySettings
    fixed_for_a_run = "n_envs", "horizon", "ranks", "algo.compress"
    """The keys of a config that resuming cannot change."""

    def __init__(self, agent: NetworkAgent, **settings: Any) -> None:
        super().__init__(agent, **settings)
        self._first_step = 0
        """Where the warm-up began. It begins again if the actions' range narrows."""
        self._credit = 0.0
        """Steps that have been earned and not yet learned from."""
        memory.require_room_to_learn(agent, has_target=True)
        self._require_room_for_step(self.settings.minibatch_size)
        self._checked_rows, self._has_warned = 0, False
        self._reward_size = RewardSize()
        self.replay = self._new_replay()
        self.checkpoint_bytes = self.replay.least_bytes
        self._copy_target()
        self.explore()

    def update(self, batch: Batch) -> dict[str, float]:
        stats = super().update(batch) | {"updates": self.updates}
        if "q_mean" in stats:
            stats["q_mean"] *= self.reward_scale
        return stats

    def defaults(self) -> dict[str, object]:
        return {
            "normalize_observations": self.agent.normalizes_by_default,
            "normalize_rewards": not self._counts_on_raw_rewards(),
        }

    @property
    def reward_scale(self) -> float:
        """What a reward or a value of 1 in a minibatch is worth in the env's units."""
        return self._reward_size.mean if self.settings.normalize_rewards else 1.0

    def learn(self, batch: Batch) -> dict[str, float]:
        settings, own = self.settings, batch
        if distributed.world_size() > 1:
            batch = Batch.joined(distributed.all_gather(replace(batch, episodes=[])))
        if batch.steps:
            self._store(batch)
        if batch.steps and settings.normalize_observations:
            observe(self.agent, own)
        self._credit += settings.replay_ratio * min(
            batch.steps, max(0, self._clock() - self._first_step - settings.learning_starts)
        )
        n_units, steps_a_unit, n_rows = self._minibatch_shape(batch)
        cost = n_units * steps_a_unit * distributed.world_size()
        if (count := int(self._credit // cost)) <= 0:
            return {}
        self._follow_agent()
        if count > _MANY_GRADIENT_STEPS and not self._has_warned:
            self._has_warned = True
            warn(
                f"A batch of {batch.steps:,} steps earns {count:,} gradient steps, at replay_ratio "
                f"{settings.replay_ratio:g} and minibatch_size {settings.minibatch_size:,}. With so large a "
                "batch, raise --algo.minibatch-size and lower --algo.replay-ratio."
            )
        if n_rows != self._checked_rows:
            self._require_room_for_step(n_rows)  # again, now that the replay has taken its share
            self._checked_rows = n_rows
        for units, draw in self._draws(count, n_units):
            self.updates += 1
            self._credit -= cost
            with self.training_layers():
                objective = self._gradient_steps([draw])
            if settings.prioritized:
                self._set_priorities(units, draw, objective)
        self._download()
        return next(iter(self.objectives.values())).grad_norm()

    def state_dict(self) -> dict[str, Any]:
        own = {"credit": self._credit, "target": self.target.state_dict(), "replay": self.replay.state_dict()}
        own |= {"reward_size": self._reward_size.state_dict(), "first_step": self._first_step}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._credit, self._first_step = state["credit"], state["first_step"]
        self._reward_size.load_state_dict(state["reward_size"])
        self.target.load_state_dict(state["target"])
        try:
            self.replay.load_state_dict(state["replay"])
        except DamagedCheckpoint as error:
            warn(f"{error}, so the replay starts empty, and learning waits for learning_starts steps.")
            self.replay = self._new_replay()
            self._credit = -self.settings.replay_ratio * self.settings.learning_starts
        self.explore()

    @abstractmethod
    def _gradient_steps(self, minibatch: list[Microbatch]) -> Objective:
        """Learn from one minibatch. Gives the objective whose errors are the priorities."""

    def _download(self) -> None:
        """Of all that the log needs from a GPU, so that an update waits for it once."""
        Objective.download(self.objectives.values())

    def _counts_on_raw_rewards(self) -> bool:
        """Whether a setting has been given that is in the reward's units."""
        return bool(self.settings.clip_rewards)

    def _networks(self) -> list[NetworkAgent]:
        return [self.agent, self.target]

    def _follow_settings(self) -> None:
        self.replay.settings = self.settings

    def _start_again(self) -> None:
        self._reward_size, self._first_step = RewardSize(), self._clock()
        if len(self.replay):
            del self.replay  # so that the memory check does not count it
            self.replay = self._new_replay()

    def _acts_at_random(self) -> bool:
        return bool(self.steps - self._first_step < self.settings.learning_starts)

    def _burn_in(self) -> int | None:
        return None

    def _clock(self) -> int:
        return self.steps + self._batch_steps

    def _store(self, batch: Batch) -> None:
        self.replay.append(batch, lambda: self._learning_bytes(batch))
        if self.settings.normalize_rewards:
            self._reward_size.add(self._rewards_of(batch), batch.valid)

    def _rewards_of(self, batch: Batch) -> Any:
        return batch.reward.clip(-1, 1) if self.settings.clip_rewards else batch.reward

    def _learning_bytes(self, batch: Batch) -> int:
        # Each loss's graph keeps its activations, and so does torch's cache from before the capture.
        a_row = (1 + len(self.objectives)) * bytes_per_sample(self.agent) + 2 * self._drawn_bytes_per_sample()
        return self._minibatch_shape(batch)[2] * a_row + 2 * _GPU_BLOCK_BYTES

    @property
    def _gpu(self) -> torch.device | None:
        return None if (device := self.agent.device).type == "cpu" else device

    def _new_replay(self) -> Replay:
        return Replay(self.agent.spec, self.settings, self._burn_in(), self._gpu)

    def _minibatch_shape(self, batch: Batch) -> tuple[int, int, int]:
        """The steps or sequences in a minibatch, the steps of each, and all its rows with any burn-in."""
        steps_a_unit = len(batch.valid) if self.replay.has_sequences else 1
        n_units = max(1, self.settings.minibatch_size // steps_a_unit)
        return n_units, steps_a_unit, n_units * (steps_a_unit + (self._burn_in() or 0))

    def _copy_target(self) -> None:
        # Moving it, even to where it is, lays an RNN's weights out again as cuDNN needs them.
        self.target = copy.deepcopy(self.agent).requires_grad_(False).to(self.agent.device)
        self.target.inputs = self.agent.inputs  # so that both see the same normalised values
        if self.agent.state_size:
            self.target.memory.previous = self.agent.memory.previous
        self._copied = structure_of(self.agent)

    def _follow_agent(self) -> None:
        """It may have been moved or loaded, or have had an attribute, a hook or a layer changed."""
        if self._copied != structure_of(self.agent):
            before = self.target.state_dict()
            self._copy_target()
            for name, tensor in self.target.state_dict().items():
                if name in before and before[name].shape == tensor.shape:
                    tensor.copy_(before[name])
        if not self.updates:
            self.target.load_state_dict(self.agent.state_dict())
        self._weights: list[list[Tensor]] = []

    def _move_target(self, share: float) -> None:
        if not self._weights:
            self._weights = [[p.detach() for p in each.parameters()] for each in (self.target, self.agent)]
        private_apis.lerp_all(self._weights[0], self._weights[1], share)
        if self._layers:  # such as batch norm, whose statistics are averages already
            for theirs, ours in zip(self.target.buffers(), self.agent.buffers(), strict=True):
                theirs.copy_(ours)

    def _set_priorities(self, units: Array, draw: Microbatch, objective: Objective) -> None:
        if (errors := objective.priority) is None:
            raise UsageError(
                f"With prioritized on, the loss's statistics need each row's error, as {PRIORITY!r}."
            )
        (errors,) = to_host([self._errors_of_units(errors, draw, len(units))])
        for drawn in distributed.all_gather((units, errors)):
            self.replay.set_errors(*drawn)

    def _errors_of_units(self, errors: Any, draw: Microbatch, n_units: int) -> Any:
        return errors

    def _fields(self, sample: Sample, generator: np.random.Generator) -> dict[str, Any]:
        """Of a minibatch, where the replay lies."""
        return {
            "weight": sample.weight,
            "observation": self.agent.nested(sample.seen.observation),
            "mask": sample.seen.mask,
            "action": sample.action,
            "reward": sample.returns / self.reward_scale,
            "discount": sample.discount,
            "next_observation": self.agent.nested(sample.successor.observation),
            "next_mask": sample.successor.mask,
        }

    def _draws(self, count: int, size: int) -> Iterator[tuple[Array, Microbatch]]:
        """`count` minibatches of `size` steps, each with the replay's numbers for them."""
        source = None
        for sample, generator in self._samples(count, size):
            layout, arrays = laid_out(self._fields(sample, generator))
            arrays = placed(arrays, self._gpu)  # one upload for all of these minibatches, and every loss
            source = source or Source(layout, {})
            for rows in itertools.starmap(slice, itertools.pairwise(range(0, len(sample.units) + 1, size))):
                yield sample.units[rows], Microbatch(source, [array[rows] for array in arrays], size)

    def _samples(self, count: int, size: int) -> Iterator[tuple[Sample, np.random.Generator]]:
        settings = self.settings
        seed, beta = (
            seeding.for_rank(settings.seed, distributed.rank()),
            value_at(settings.priority_beta, self._clock()),
        )
        generator = seeding.generator(seed, seeding.Stream.MINIBATCHES, self._clock())
        # Each draw by priority has to see the errors of the one before.
        one_by_one = settings.prioritized or self.replay.has_sequences
        most = _GPU_BLOCK_BYTES if self.replay.gpu else _BLOCK_BYTES
        block = 1 if one_by_one else max(1, most // (size * self._drawn_bytes_per_sample()))
        for done in range(0, count, block):
            if (sample := self.replay.sample(size * min(block, count - done), generator, beta)) is None:
                return
            yield sample, generator

    def _drawn_bytes_per_sample(self) -> int:
        spec: EnvSpec = self.agent.spec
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
            f"{rows:,} drawn steps, with n_step={self.settings.n_step:,}": rows
            * self._drawn_bytes_per_sample()
        }
        memory.require_room_for_step(self.agent, rows, drawn)


def laid_out(fields: dict[str, Any]) -> tuple[dict[str, Any], Sequence[Any]]:
    """The layout of a `Source`, and the arrays of a `Microbatch`."""
    arrays: list[Any] = []

    def place(array: Any) -> int:
        arrays.append(array)
        return len(arrays) - 1

    return map_nested(place, fields, (np.ndarray, Tensor)), arrays  # type: ignore[arg-type]
