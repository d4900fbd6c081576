"""The base class of the algorithms that learn from a replay."""

import copy
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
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
from rlkit.algos.normalization import normalizes_by_default, observe
from rlkit.algos.objective import PRIORITY, Objective
from rlkit.algos.reward_statistics import RewardSize
from rlkit.algos.schedules import FractionSchedule, Schedule, value_at
from rlkit.buffers import Array, ArrayOrTensor, Batch
from rlkit.buffers.arrays import to_host
from rlkit.capture import map_nested
from rlkit.errors import DamagedCheckpoint, UsageError, warn
from rlkit.replay import Replay, ReplaySettings, Sample
from rlkit.replay.ring import placed
from rlkit.replay.storage import IF_PRIORITIZED
from rlkit.settings import AUTO, Count, CountOrZero, Limit, Positive

# Small minibatches are sampled in blocks of up to this many bytes, from a replay on the host and on a GPU.
_BLOCK_BYTES, _GPU_BLOCK_BYTES = 2**22, 2**26
# More gradient steps than this per batch suggest that the settings were meant for far fewer envs.
_MANY_GRADIENT_STEPS = 10_000
# The bytes needed per step of an n-step window, not counting the action.
_WINDOW_BYTES = 64


@dataclass(frozen=True)
class OffPolicySettings(ReplaySettings, AlgoSettings):
    lr: Schedule = 1e-3
    max_grad_norm: Limit = 10.0
    minibatch_size: Count = 256
    """Steps in one gradient step."""
    replay_ratio: Positive = 256.0
    """Replayed steps for each env step. Gradient steps per env step are replay_ratio / minibatch_size."""
    learning_starts: CountOrZero = 1000
    """Steps of random actions before any learning."""
    priority_beta: Annotated[FractionSchedule, IF_PRIORITIZED] = 0.6
    """How much of the bias of priorities to undo, from 0 to 1."""
    normalize_observations: bool = AUTO
    """Standardise Box observations. Default: on, unless the agent has a module of your own."""
    normalize_rewards: bool = AUTO
    """Divide rewards by their mean size. Default: on, unless you give a setting in the reward's units."""


class OffPolicy(Algo):
    """Stores each batch in a replay, and takes as many gradient steps as `replay_ratio` calls for.

    The ratio holds in every mode and for any batch size. Any field of `Settings` can be given as a keyword.

    In a minibatch, `reward` is the discounted sum over `n_step` steps, `next_observation` follows those
    steps, and `discount` multiplies its value. The discount is 0 after a termination.

    In distributed training, every rank stores the batches of all ranks and samples its own minibatches.
    """

    Settings: ClassVar[type[OffPolicySettings]]
    takes_tensors = True
    settings: OffPolicySettings
    fixed_for_a_run = "n_envs", "horizon", "ranks", "algo.compress", "max_items", "max_edges"
    """The config keys that cannot change when a run is resumed."""

    def __init__(self, agent: NetworkAgent, **settings: Any) -> None:
        super().__init__(agent, **settings)
        self._first_step = 0
        """The step at which the warm-up began. The warm-up restarts when the action range is replaced."""
        self._credit = 0.0
        """The number of samples that the replay ratio allows and that have not been learned from yet."""
        memory.require_room_to_learn(agent, has_target=True)
        self._require_room_for_step(self.settings.minibatch_size)
        self._checked_samples, self._has_warned = 0, False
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
            "normalize_observations": normalizes_by_default(self.agent),
            "normalize_rewards": not self._needs_raw_rewards(),
        }

    @property
    def reward_scale(self) -> float:
        """The factor that converts a minibatch's rewards and values to the env's units."""
        return self._reward_size.mean if self.settings.normalize_rewards else 1.0

    def learn(self, batch: Batch) -> dict[str, float]:
        settings, local_batch = self.settings, batch
        if distributed.world_size() > 1:
            batch = Batch.joined(distributed.all_gather(replace(batch, episodes=[])))
        if batch.steps:
            self._store(batch)
        if batch.steps and settings.normalize_observations:
            observe(self.agent, local_batch)
        self._credit += settings.replay_ratio * min(
            batch.steps, max(0, self._clock() - self._first_step - settings.learning_starts)
        )
        n_items, steps_per_item, n_samples = self._minibatch_shape(batch)
        cost = n_items * steps_per_item * distributed.world_size()
        if (count := int(self._credit // cost)) <= 0:
            return {}
        self._refresh_target()
        if count > _MANY_GRADIENT_STEPS and not self._has_warned:
            self._has_warned = True
            warn(
                f"A batch of {batch.steps:,} steps earns {count:,} gradient steps, at replay_ratio "
                f"{settings.replay_ratio:g} and minibatch_size {settings.minibatch_size:,}. With so large a "
                "batch, raise --algo.minibatch-size and lower --algo.replay-ratio."
            )
        if n_samples != self._checked_samples:
            self._require_room_for_step(n_samples)  # again, with the replay allocated
            self._checked_samples = n_samples
        for indices, microbatch in self._minibatches(count, n_items):
            self.updates += 1
            self._credit -= cost
            with self.training_layers():
                objective = self._gradient_steps([microbatch])
            if settings.prioritized:
                self._set_priorities(indices, microbatch, objective)
        self._download()
        return next(iter(self.objectives.values())).grad_norm()

    def state_dict(self) -> dict[str, Any]:
        state = {
            "credit": self._credit,
            "target": self.target.state_dict(),
            "replay": self.replay.state_dict(),
        }
        state |= {"reward_size": self._reward_size.state_dict(), "first_step": self._first_step}
        return super().state_dict() | state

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
        self.note_value_units()

    def note_value_units(self) -> None:
        self.agent.set_value_units(self.reward_scale)

    @abstractmethod
    def _gradient_steps(self, minibatch: list[Microbatch]) -> Objective:
        """Learns from one minibatch. Returns the objective whose errors set the priorities."""

    def _download(self) -> None:
        """Copies everything that the log needs from the GPU, so that an update waits for it only once."""
        Objective.download(self.objectives.values())

    def _needs_raw_rewards(self) -> bool:
        """Returns whether the user gave a setting that is in the reward's units."""
        return bool(self.settings.clip_rewards)

    def _networks(self) -> list[NetworkAgent]:
        return [self.agent, self.target]

    def _apply_settings(self) -> None:
        self.replay.settings = self.settings

    def _reset_experience(self) -> None:
        self._reward_size, self._first_step = RewardSize(), self._clock()
        if len(self.replay):
            del self.replay  # so that the memory check does not count it
            self.replay = self._new_replay()

    def _acts_at_random(self) -> bool:
        return bool(self.steps - self._first_step < self.settings.learning_starts)

    def _burn_in(self) -> int | None:
        """Returns the burn-in length of replayed sequences, or None to replay single steps."""
        return None

    def _clock(self) -> int:
        return self.steps + self._batch_steps

    def _store(self, batch: Batch) -> None:
        self.replay.append(batch, lambda: self._learning_bytes(batch))
        if self.settings.normalize_rewards:
            self._reward_size.add(self._rewards_of(batch), batch.valid)

    def _rewards_of(self, batch: Batch) -> Array:
        return batch.reward.clip(-1, 1) if self.settings.clip_rewards else batch.reward

    def _learning_bytes(self, batch: Batch) -> int:
        # Each loss's graph keeps its activations, and so does torch's cache from before the capture.
        per_sample = (1 + len(self.objectives)) * bytes_per_sample(
            self.agent
        ) + 2 * self._replay_bytes_per_sample()
        return self._minibatch_shape(batch)[2] * per_sample + 2 * _GPU_BLOCK_BYTES

    @property
    def _gpu(self) -> torch.device | None:
        return None if (device := self.agent.device).type == "cpu" else device

    def _new_replay(self) -> Replay:
        return Replay(self.agent.spec, self.settings, self._burn_in(), self._gpu)

    def _minibatch_shape(self, batch: Batch) -> tuple[int, int, int]:
        """Returns a minibatch's replay items (steps or sequences), steps per item, and size with burn-in."""
        steps_per_item = len(batch.valid) if self.replay.has_sequences else 1
        n_items = max(1, self.settings.minibatch_size // steps_per_item)
        return n_items, steps_per_item, n_items * (steps_per_item + (self._burn_in() or 0))

    def _copy_target(self) -> None:
        # `to` lays an RNN's weights out as cuDNN needs them, even if the device stays the same.
        self.target = copy.deepcopy(self.agent).requires_grad_(False).to(self.agent.device)
        self.target.inputs = self.agent.inputs  # both networks share the normalisers
        if self.agent.state_size:
            self.target.memory.previous = self.agent.memory.previous
        self._copied_structure = structure_of(self.agent)

    def _refresh_target(self) -> None:
        """Rebuilds the target if the agent has moved, or an attribute, a hook or a layer has changed.

        Before the first gradient step it also copies the weights, in case others were loaded.
        """
        if self._copied_structure != structure_of(self.agent):
            old_weights = self.target.state_dict()
            self._copy_target()
            for name, tensor in self.target.state_dict().items():
                if name in old_weights and old_weights[name].shape == tensor.shape:
                    tensor.copy_(old_weights[name])
        if not self.updates:
            self.target.load_state_dict(self.agent.state_dict())
        self._weights: list[list[Tensor]] = []

    def _move_target(self, tau: float) -> None:
        """Moves the target's weights a fraction `tau` of the way to the agent's. 1 copies them."""
        if not self._weights:
            self._weights = [[p.detach() for p in each.parameters()] for each in (self.target, self.agent)]
        private_apis.lerp_all(self._weights[0], self._weights[1], tau)
        if self._layers:  # batch norm statistics are averages already, so they are copied
            for target_buffer, buffer in zip(self.target.buffers(), self.agent.buffers(), strict=True):
                target_buffer.copy_(buffer)

    def _set_priorities(self, indices: Array, microbatch: Microbatch, objective: Objective) -> None:
        if (errors := objective.priority) is None:
            raise UsageError(
                f"With prioritized on, the loss's statistics need each row's error, as {PRIORITY!r}."
            )
        (errors,) = to_host([self._item_errors(errors, microbatch, len(indices))])
        for of_rank in distributed.all_gather((indices, errors)):
            self.replay.set_errors(*of_rank)

    def _item_errors(self, errors: ArrayOrTensor, microbatch: Microbatch, n_items: int) -> ArrayOrTensor:
        """Returns one error per replay item, from the loss's per-sample errors."""
        return errors

    def _minibatch_fields(self, sample: Sample, generator: np.random.Generator) -> dict[str, object]:
        """Returns a minibatch's fields, on the replay's device."""
        return {
            "weight": sample.weight,
            "observation": self.agent.nested(sample.current.observation),
            "mask": sample.current.mask,
            "action": sample.action,
            "reward": sample.returns / self.reward_scale,
            "discount": sample.discount,
            "next_observation": self.agent.nested(sample.successor.observation),
            "next_mask": sample.successor.mask,
        }

    def _minibatches(self, count: int, size: int) -> Iterator[tuple[Array, Microbatch]]:
        """Yields `count` minibatches of `size` items, each with its indices in the replay."""
        source = None
        for sample, generator in self._samples(count, size):
            layout, arrays = laid_out(self._minibatch_fields(sample, generator))
            arrays = placed(arrays, self._gpu)  # one upload serves the whole block and every loss
            source = source or Source(layout, {})
            for part in itertools.starmap(slice, itertools.pairwise(range(0, len(sample.indices) + 1, size))):
                yield sample.indices[part], Microbatch(source, [array[part] for array in arrays], size)

    def _samples(self, count: int, size: int) -> Iterator[tuple[Sample, np.random.Generator]]:
        settings = self.settings
        seed, beta = (
            seeding.for_rank(settings.seed, distributed.rank()),
            value_at(settings.priority_beta, self._clock()),
        )
        generator = seeding.generator(seed, seeding.Stream.MINIBATCHES, self._clock())
        # Prioritised sampling needs the errors of the previous minibatch.
        one_by_one = settings.prioritized or self.replay.has_sequences
        max_bytes = _GPU_BLOCK_BYTES if self.replay.gpu else _BLOCK_BYTES
        block = 1 if one_by_one else max(1, max_bytes // (size * self._replay_bytes_per_sample()))
        for done in range(0, count, block):
            if (sample := self.replay.sample(size * min(block, count - done), generator, beta)) is None:
                return
            yield sample, generator

    def _replay_bytes_per_sample(self) -> int:
        spec: EnvSpec = self.agent.spec
        observation, action = (
            sum(
                math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize
                for leaf in spaces.leaf_spaces(space)
            )
            for space in (spec.observation_space, spec.action_space)
        )
        return 2 * (observation + spec.mask_size) + int(self.settings.n_step) * (action + _WINDOW_BYTES)

    def _require_room_for_step(self, n_samples: int) -> None:
        needs = {
            f"{n_samples:,} drawn steps, with n_step={self.settings.n_step:,}": n_samples
            * self._replay_bytes_per_sample()
        }
        memory.require_room_for_step(self.agent, n_samples, needs)


def laid_out(fields: Mapping[str, object]) -> tuple[dict[str, Any], Sequence[Any]]:
    """Splits nested fields into the layout of a `Source` and the arrays of a `Microbatch`."""
    arrays: list[ArrayOrTensor] = []

    def place(array: ArrayOrTensor) -> int:
        arrays.append(array)
        return len(arrays) - 1

    return map_nested(place, fields, (np.ndarray, Tensor)), arrays  # type: ignore[arg-type]
