"""The replay's settings and its storage, which keeps the sampler's layout and each observation once."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import torch

from rlkit import checks, distributed
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.buffers import Array, ArrayOrTensor, Batch, require_memory
from rlkit.buffers.arrays import namespace, to_host
from rlkit.buffers.tree import leaves, named_leaves
from rlkit.errors import NotEnoughMemoryError, UsageError, warn
from rlkit.replay import frames
from rlkit.replay.frames import FrameLayout, Frames
from rlkit.replay.ring import RingBuffer, require_room_on, tensor_dtype
from rlkit.settings import Count, Fraction, OnlyIf, Settings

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
    """Clip rewards to [-1, 1] for learning, as is usual on Atari. Logs keep the env's own."""
    prioritized: bool = False
    """Replay what had a large error more often."""
    priority_alpha: Annotated[Fraction, IF_PRIORITIZED] = 0.6
    """A priority is the error to this power."""
    compress: bool = False
    """Keep images compressed with lz4, which loses nothing."""
    replay_dir: Annotated[str, checks.path] | None = None
    """A folder on whose disk to keep the replay, instead of in memory."""


class StorageShape(TypedDict):
    """The sizes and layouts that are known only once the first batch has arrived."""

    n_envs: int
    horizon: int
    layouts: list[FrameLayout | None]
    state_size: int


class Observations(NamedTuple):
    observation: list[ArrayOrTensor]
    """The leaves of the observations."""
    mask: ArrayOrTensor | None
    first: ArrayOrTensor


class Transitions(NamedTuple):
    action: ArrayOrTensor
    reward: ArrayOrTensor
    duration: ArrayOrTensor
    terminated: ArrayOrTensor
    truncated: ArrayOrTensor
    valid: ArrayOrTensor


_VALID = Transitions._fields.index("valid")


class Storage:
    """Stores row t of env b at position t * B + b, so a step's successor is B positions further on.

    It holds the positions from `oldest` up to `written`, and the observations of one more row.

    With `gpu`, the data is on that GPU. The host keeps a copy of what its decisions need: the `valid` and
    `first` flags, and the frame indices.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: ReplaySettings,
        shape: StorageShape,
        extra_needs: dict[str, int],
        gpu: torch.device | None,
        reserve: int,
    ) -> None:
        """The memory check includes the replay's `extra_needs`, and on a GPU `reserve` bytes for learning."""
        self.n_envs, self._has_mask, self._size = shape["n_envs"], bool(spec.mask_size), settings.replay_size
        self.capacity = self.n_envs * math.ceil(settings.replay_size / self.n_envs)
        named, batch_size = _observation_example(spec), self.n_envs * (shape["horizon"] + 1)
        self._frames = [
            layout and Frames(leaf, layout, self.capacity, batch_size)
            for leaf, layout in zip(named.values(), shape["layouts"], strict=True)
        ]
        leaves_and_stores = list(zip(named.values(), self._frames, strict=True))
        fields = [np.zeros(store.depth, np.int64) if store else leaf for leaf, store in leaves_and_stores]
        self._needs = (
            extra_needs
            | _other_needs(spec, settings)
            | {
                name: self.capacity * leaf.nbytes + (store.nbytes() if store else 0)
                for name, leaf, store in zip(named, fields, self._frames, strict=True)
            }
        )
        self._examples, self._batch_size = list(named.values()), batch_size
        folder = None if gpu else _require_host_room(spec, settings, self._needs)
        if gpu:
            self._require_room_on(gpu, reserve)
        fields += [np.zeros(spec.mask_size, bool), np.zeros((), bool)]
        self._first = len(fields) - 1
        mirrored = [*(i for i, store in enumerate(self._frames) if store), self._first]
        self._observations = RingBuffer(fields, self.capacity + self.n_envs, folder, gpu, mirrored)
        self._transitions = RingBuffer(_transition_example(spec), self.capacity, folder, gpu, [_VALID])
        for store in filter(None, self._frames):
            store.allocate(folder, gpu)
        self.oldest, self._may_grow = 0, True

    @staticmethod
    def check_memory(spec: EnvSpec, settings: ReplaySettings, gpu: torch.device | None) -> int:
        """Raises if the replay cannot fit even with frame stacking and compression.

        Returns the minimum bytes that the observations need.
        """
        if settings.compress:
            frames.lz4()
        needs = {}
        for name, leaf in _observation_example(spec).items():
            depth = max((leaf.shape[axis] for axis in frames.stack_axes(leaf)), default=1)
            is_compressed = settings.compress and frames.is_compressible(leaf)
            needs[name] = settings.replay_size * (8 if is_compressed else leaf.nbytes // depth)
        observation_bytes, other_ranks = sum(needs.values()), distributed.local_world_size() - 1
        needs |= _other_needs(spec, settings)
        try:
            _require_host_room(
                spec,
                settings,
                needs
                | ({"the other ranks' replays": other_ranks * observation_bytes} if other_ranks else {}),
            )
        except NotEnoughMemoryError as error:
            if not gpu:
                raise
            try:
                require_room_on(gpu, "the replay", needs)
            except NotEnoughMemoryError:
                raise error from None
        return observation_bytes

    @property
    def written(self) -> int:
        return self._transitions.written

    @property
    def gpu(self) -> torch.device | None:
        return self._transitions.gpu

    def move_to(self, gpu: torch.device, reserve: int) -> None:
        """Moves the data to `gpu`. If it does not fit, this raises and changes nothing."""
        self._require_room_on(gpu, reserve)
        self._observations, self._transitions, *others = [
            ring.copy(ring.capacity, gpu) for ring in self._rings()
        ]
        for store, ring in zip(filter(None, self._frames), others, strict=True):
            store.ring = ring

    def append(self, batch: Batch) -> None:
        """Stores a batch, which must be on the same device as the storage."""
        xp, observation = namespace(batch.valid), leaves(batch.observation)
        if gpu := self.gpu:
            with_examples = zip(observation, self._examples, strict=True)
            observation = [leaf.to(tensor_dtype(example, gpu)) for leaf, example in with_examples]
        observation_fields = [
            *observation,
            batch.first[..., None][..., :0] if batch.mask is None else batch.mask,
        ]
        are_same = []
        if self._observations.written:
            last = self._as_observations(self._observations.between(self.written, self._observations.written))
            stored = *last.observation, last.mask, last.first
            compared = zip(stored, [*observation_fields, batch.first], strict=True)
            are_same = [(old == new[0]).all() for old, new in compared if old is not None]
        first, valid, *are_same = to_host([batch.first, batch.valid, *are_same])
        observation_fields.append(first)
        duration = xp.ones_like(batch.reward) if batch.duration is None else batch.duration
        transition_fields = [batch.action, batch.reward, duration, batch.terminated, batch.truncated, valid]
        if self._observations.written and all(are_same):
            observation_fields = [field[1:] for field in observation_fields]
        elif self._observations.written:
            # The envs were reset. As after a truncation, their last observations get an invalid row.
            self._transitions.append([namespace(field).zeros_like(field[0]) for field in transition_fields])
        for i, store in enumerate(self._frames):
            if store:
                self._make_room(i, store)
                written = self._observations.written
                observation_fields[i] = store.add(
                    observation_fields[i], self._frame_indices(i, written - self.n_envs) if written else None
                )
        for ring, fields in (
            (self._observations, observation_fields),
            (self._transitions, transition_fields),
        ):
            ring.append([field.reshape(len(field) * self.n_envs, *field.shape[2:]) for field in fields])
        self._drop_overwritten()

    def observations(self, positions: ArrayOrTensor) -> Observations:
        return self._as_observations(self._observations.take(positions))

    def transitions(self, positions: ArrayOrTensor) -> Transitions:
        return Transitions(*self._transitions.take(positions))

    def is_valid(self, positions: Array) -> Array:
        return self._transitions.mirror(_VALID, positions)

    def is_first(self, positions: Array) -> Array:
        return self._observations.mirror(self._first, positions)

    def state_dict(self) -> list[dict[str, object]]:
        return [ring.state_dict() for ring in self._rings()]

    def load_state_dict(self, state: list[dict[str, object]]) -> None:
        for ring, saved in zip(self._rings(), state, strict=True):
            ring.load_state_dict(saved)
        self._drop_overwritten()

    def _rings(self) -> list[RingBuffer]:
        return [self._observations, self._transitions, *(store.ring for store in self._frames if store)]

    def _as_observations(self, fields: list[ArrayOrTensor]) -> Observations:
        *stored, mask, first = fields
        observation = [
            store.get(leaf) if store else leaf for leaf, store in zip(stored, self._frames, strict=True)
        ]
        return Observations(observation, mask if self._has_mask else None, first)

    def _frame_indices(self, i: int, position: int) -> Array:
        """Returns the frame indices of leaf `i` for the row that starts at `position`."""
        return self._observations.mirror(i, np.arange(position, position + self.n_envs))

    def _require_room_on(self, gpu: torch.device, reserve: int) -> None:
        storing = {"storing a batch": 3 * self._batch_size * sum(leaf.nbytes for leaf in self._examples)}
        require_room_on(
            gpu, f"a replay of {self._size:,} steps", self._needs | storing | {"learning": reserve}
        )

    def _drop_overwritten(self) -> None:
        """Advances `oldest` past the rows that have been overwritten, or whose frames have."""
        self.oldest = max(self.oldest, self._transitions.oldest)
        for i, store in enumerate(self._frames):
            while store and self._frame_indices(i, self.oldest).min() < store.ring.oldest:
                self.oldest += self.n_envs

    def _make_room(self, i: int, store: Frames) -> None:
        if self._may_grow and (kept := self.written - self.oldest):
            try:
                store.make_room(self._frame_indices(i, self.oldest).min(), kept)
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


def _require_host_room(spec: EnvSpec, settings: ReplaySettings, needs: dict[str, int]) -> Path | None:
    """Raises unless `needs` fit in memory or on disk. Returns the folder to allocate in, if any."""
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
