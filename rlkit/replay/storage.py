"""What a replay holds: the sampler's rows, in the same layout, with each observation once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch

from rlkit import checks, distributed
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.buffers import Array, Batch, require_memory
from rlkit.buffers.arrays import namespace, to_host
from rlkit.buffers.tree import leaves, named_leaves
from rlkit.errors import NotEnoughMemoryError, UsageError, warn
from rlkit.replay import frames
from rlkit.replay.frames import Frames
from rlkit.replay.ring import RingBuffer, require_room_on, tensor_dtype
from rlkit.settings import (
    Count,
    Fraction,
    OnlyIf,
    Settings,
)

IF_PRIORITIZED = OnlyIf(lambda settings: settings.prioritized, "unless prioritized is on. Turn that on")


@dataclass(frozen=True)
class ReplaySettings(Settings):
    section = "algorithm"

    replay_size: Count = 1_000_000
    """The latest steps to keep."""
    gamma: Fraction = 0.99
    """Discount for a step, or for a unit of time if the env gives durations."""
    n_step: Count = 1
    """Rewards to sum before bootstrapping."""
    clip_rewards: bool = False
    """Learn from rewards cut to -1 and 1, as is usual on Atari. Logs keep the env's own."""
    prioritized: bool = False
    """Replay what had a large error more often."""
    priority_alpha: Annotated[Fraction, IF_PRIORITIZED] = 0.6
    """A priority is the error to this power."""
    compress: bool = False
    """Keep images compressed with lz4, which loses nothing."""
    replay_dir: Annotated[str, checks.path] | None = None
    """A folder on whose disk to keep the replay, instead of in memory."""


class Observations(NamedTuple):
    observation: list[Any]
    """Its leaves."""
    mask: Any
    first: Any


class Transitions(NamedTuple):
    action: Any
    reward: Any
    duration: Any
    terminated: Any
    truncated: Any
    valid: Any


_VALID = Transitions._fields.index("valid")


class Storage:
    """Row t of env b is item t * B + b, so an item's successor is B further on.

    The items from `oldest` up to `written` are there, and the observations of one row more. `shape` has
    what only a first batch shows: `n_envs`, `horizon`, and each leaf's `frames.layout_of`.

    With `gpu` it lies there. The host keeps a copy of the little that it decides by: which rows are valid,
    which are first, and the numbers of their frames.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: ReplaySettings,
        shape: Mapping[str, Any],
        also: dict[str, int],
        gpu: torch.device | None,
        reserve: int,
    ) -> None:
        """`also` are further needs of the replay, for the memory check, and `reserve` those of learning."""
        self.n_envs, self._has_mask, self._size = shape["n_envs"], bool(spec.mask_size), settings.replay_size
        self.capacity = self.n_envs * math.ceil(settings.replay_size / self.n_envs)
        named, batch_rows = _observation_example(spec), self.n_envs * (shape["horizon"] + 1)
        self._frames = [
            layout and Frames(leaf, layout, self.capacity, batch_rows)
            for leaf, layout in zip(named.values(), shape["layouts"], strict=True)
        ]
        pairs = list(zip(named.values(), self._frames, strict=True))
        seen = [np.zeros(own.depth, np.int64) if own else leaf for leaf, own in pairs]
        self._needs = (
            also
            | _other_needs(spec, settings)
            | {
                name: self.capacity * leaf.nbytes + (own.nbytes() if own else 0)
                for name, leaf, own in zip(named, seen, self._frames, strict=True)
            }
        )
        self._examples, self._batch_rows = list(named.values()), batch_rows
        folder = None if gpu else _require(spec, settings, self._needs)
        if gpu:
            self._require_room_on(gpu, reserve)
        seen += [np.zeros(spec.mask_size, bool), np.zeros((), bool)]
        self._first = len(seen) - 1
        mirrored = [*(i for i, own in enumerate(self._frames) if own), self._first]
        self._observations = RingBuffer(seen, self.capacity + self.n_envs, folder, gpu, mirrored)
        self._transitions = RingBuffer(_transition_example(spec), self.capacity, folder, gpu, [_VALID])
        for own in filter(None, self._frames):
            own.allocate(folder, gpu)
        self.oldest, self._may_grow = 0, True

    @staticmethod
    def check_memory(spec: EnvSpec, settings: ReplaySettings, gpu: torch.device | None) -> int:
        """Refuse at once what could not fit even with frames that stack and compress. Gives those bytes."""
        if settings.compress:
            frames.lz4()
        needs = {}
        for name, leaf in _observation_example(spec).items():
            depth = max((leaf.shape[axis] for axis in frames.stack_axes(leaf)), default=1)
            is_compressed = settings.compress and frames.is_compressible(leaf)
            needs[name] = settings.replay_size * (8 if is_compressed else leaf.nbytes // depth)
        own, others = sum(needs.values()), distributed.local_world_size() - 1
        needs |= _other_needs(spec, settings)
        try:
            _require(spec, settings, needs | ({"the other ranks' replays": others * own} if others else {}))
        except NotEnoughMemoryError as error:
            if not gpu:
                raise
            try:
                require_room_on(gpu, "the replay", needs)
            except NotEnoughMemoryError:
                raise error from None
        return own

    @property
    def written(self) -> int:
        return self._transitions.written

    @property
    def gpu(self) -> torch.device | None:
        return self._transitions.gpu

    def move_to(self, gpu: torch.device, reserve: int) -> None:
        """If there is no room, it raises and stays as it was."""
        self._require_room_on(gpu, reserve)
        self._observations, self._transitions, *others = [
            ring.copy(ring.capacity, gpu) for ring in self._rings()
        ]
        for own, ring in zip(filter(None, self._frames), others, strict=True):
            own.ring = ring

    def append(self, batch: Batch) -> None:
        """Of a batch that lies where this does."""
        xp, observation = namespace(batch.valid), leaves(batch.observation)
        if gpu := self.gpu:
            pairs = zip(observation, self._examples, strict=True)
            observation = [leaf.to(tensor_dtype(example, gpu)) for leaf, example in pairs]
        seen = [*observation, batch.first[..., None][..., :0] if batch.mask is None else batch.mask]
        are_same = []
        if self._observations.written:
            last = self._as_observations(self._observations.between(self.written, self._observations.written))
            ours = *last.observation, last.mask, last.first
            compared = zip(ours, [*seen, batch.first], strict=True)
            are_same = [(kept == given[0]).all() for kept, given in compared if kept is not None]
        first, valid, *are_same = to_host([batch.first, batch.valid, *are_same])
        seen.append(first)
        duration = xp.ones_like(batch.reward) if batch.duration is None else batch.duration
        taken = [batch.action, batch.reward, duration, batch.terminated, batch.truncated, valid]
        if self._observations.written and all(are_same):
            seen = [field[1:] for field in seen]
        elif self._observations.written:
            # The envs began anew. As after a truncation, their last observations keep an invalid row.
            self._transitions.append([namespace(field).zeros_like(field[0]) for field in taken])
        for i, own in enumerate(self._frames):
            if own:
                self._make_room(i, own)
                written = self._observations.written
                seen[i] = own.add(seen[i], self._numbers(i, written - self.n_envs) if written else None)
        for ring, fields in ((self._observations, seen), (self._transitions, taken)):
            ring.append([field.reshape(len(field) * self.n_envs, *field.shape[2:]) for field in fields])
        self._forget()

    def observations(self, items: Any) -> Observations:
        return self._as_observations(self._observations.take(items))

    def transitions(self, items: Any) -> Transitions:
        return Transitions(*self._transitions.take(items))

    def is_valid(self, items: Array) -> Array:
        return self._transitions.mirror(_VALID, items)

    def is_first(self, items: Array) -> Array:
        return self._observations.mirror(self._first, items)

    def state_dict(self) -> list[Any]:
        return [ring.state_dict() for ring in self._rings()]

    def load_state_dict(self, state: list[Any]) -> None:
        for ring, saved in zip(self._rings(), state, strict=True):
            ring.load_state_dict(saved)
        self._forget()

    def _rings(self) -> list[RingBuffer]:
        return [self._observations, self._transitions, *(own.ring for own in self._frames if own)]

    def _as_observations(self, fields: list[Any]) -> Observations:
        *stored, mask, first = fields
        observation = [own.get(leaf) if own else leaf for leaf, own in zip(stored, self._frames, strict=True)]
        return Observations(observation, mask if self._has_mask else None, first)

    def _numbers(self, i: int, item: int) -> Array:
        """Those of leaf i's frames, in the row that starts with `item`."""
        return self._observations.mirror(i, np.arange(item, item + self.n_envs))

    def _require_room_on(self, gpu: torch.device, reserve: int) -> None:
        storing = {"storing a batch": 3 * self._batch_rows * sum(leaf.nbytes for leaf in self._examples)}
        require_room_on(
            gpu, f"a replay of {self._size:,} steps", self._needs | storing | {"learning": reserve}
        )

    def _forget(self) -> None:
        """A row goes when its own place is taken, or that of one of its frames."""
        self.oldest = max(self.oldest, self._transitions.oldest)
        for i, own in enumerate(self._frames):
            while own and self._numbers(i, self.oldest).min() < own.ring.oldest:
                self.oldest += self.n_envs

    def _make_room(self, i: int, own: Frames) -> None:
        if self._may_grow and (kept := self.written - self.oldest):
            try:
                own.make_room(self._numbers(i, self.oldest).min(), kept)
            except NotEnoughMemoryError:
                self._may_grow = False
                warn(
                    f"The replay is full at {kept:,} steps, not {self._size:,}: its frames take more room "
                    "than the first batch's did, and there is no memory to grow into."
                )


def _observation_example(spec: EnvSpec) -> dict[str, Array]:
    space = spec.observation_space
    zeros = (np.zeros(leaf.shape or (), leaf.dtype) for leaf in spaces.leaf_spaces(space))
    return dict(named_leaves(spaces.tree(space, zeros), "observation"))


def _transition_example(spec: EnvSpec) -> list[Array]:
    return [values.stored_action(spec.action_space), *np.zeros(2, np.float32), *np.zeros(3, bool)]


def _other_needs(spec: EnvSpec, settings: ReplaySettings) -> dict[str, int]:
    per_step = sum(field.nbytes for field in _transition_example(spec)) + 1 + spec.mask_size
    return {"action, reward, mask and flags": settings.replay_size * per_step}


def _require(spec: EnvSpec, settings: ReplaySettings, needs: dict[str, int]) -> Path | None:
    """Gives the folder to allocate in, if any."""
    size = settings.replay_size
    folder = Path(settings.replay_dir).expanduser() if settings.replay_dir else None
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the replay_dir {folder}: {error.strerror}.") from None

    def advise(share: float) -> str:
        ways = [f"keep {int(share * size):,} steps (replay_size, --algo.replay-size)"]
        if not settings.compress and any(map(frames.is_compressible, _observation_example(spec).values())):
            ways.append("compress the images (compress=True, --algo.compress)")
        ways.append(f"put it on {'another' if folder else 'a'} disk (replay_dir, --algo.replay-dir)")
        return f"What would fit: {'; or '.join(ways)}."

    require_memory(f"a replay of {size:,} steps", needs, advise, folder=folder)
    return folder
