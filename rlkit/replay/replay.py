"""Samples steps or sequences from the storage, with their n-step returns and priorities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit.adapters import EnvSpec
from rlkit.buffers import Array, ArrayOrTensor, Batch, leaves
from rlkit.buffers.arrays import namespace, to_host
from rlkit.errors import NotEnoughMemoryError, RlkitError, UsageError, warn
from rlkit.replay import frames
from rlkit.replay.ring import RingBuffer, gpu_of, placed
from rlkit.replay.storage import Observations, ReplaySettings, Storage, StorageShape, Transitions
from rlkit.replay.sum_tree import SumTree

_MIN_ERROR = 1e-6
# If the first batch is on a GPU, this many envs are copied to the host to detect frame stacks.
_ENVS_TO_INSPECT = 64


class Sample(NamedTuple):
    """N steps. The TD target of each is `returns + discount * value(successor)`.

    Fields of type `Array` are on the host. The others are tensors if the replay is on a GPU.
    """

    indices: Array
    """The indices of the sampled steps or sequences, for `set_errors`."""
    weight: ArrayOrTensor
    """The importance weights that correct for priorities, at most 1. Invalid steps of a sequence get 0."""
    action: ArrayOrTensor
    returns: ArrayOrTensor
    discount: ArrayOrTensor
    current: Observations
    """For sequences: the burn-in, the steps and one more row, flattened with time first."""
    successor: Any
    """The `Observations` to bootstrap from. For sequences, their indices in `current` after the burn-in."""
    history: tuple[ArrayOrTensor, Transitions, Array] | None = None
    """For n sequences: the stored recurrent states [n, S], the transitions [L, n] and `first` [L + 1, n]."""


class Replay:
    """A replay buffer of single steps, or of sequences if `burn_in` is given.

    It is allocated at the first batch, when its memory is checked again.

    A sequence starts at the first row of a batch, where the sampler provides the recurrent state. It has
    `burn_in` rows and then `horizon` steps to learn from, so the learned steps of sequences never overlap.

    The replay is kept in host memory. It moves to a GPU when batches arrive there, if it fits and is neither
    compressed nor on disk. `gpu` is the learner's GPU, which may take a replay too large for the host.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: ReplaySettings,
        burn_in: int | None = None,
        gpu: torch.device | None = None,
    ) -> None:
        self._may_leave_host = not (settings.compress or settings.replay_dir)
        self._spare_gpu = gpu if self._may_leave_host else None
        self.least_bytes = Storage.check_memory(spec, settings, self._spare_gpu)
        self._is_consistent = True
        self._spec, self.settings, self._burn_in = spec, settings, burn_in
        self.has_sequences = burn_in is not None
        self._shape: StorageShape | None = None
        self._available, self._max_priority = range(0), 1.0
        self._storage: Storage
        self._starts: RingBuffer | None

    def __len__(self) -> int:
        """Returns the number of steps stored, over all envs."""
        return self._storage.written - self._storage.oldest if self._shape else 0

    @property
    def gpu(self) -> torch.device | None:
        """The GPU that holds the replay, or None if it is on the host."""
        return self._storage.gpu if self._shape else None

    def append(self, batch: Batch, reserve: Callable[[], int] = int) -> None:
        """Stores a batch. `reserve` returns the bytes to leave free on a GPU for learning."""
        horizon, n_envs = batch.valid.shape
        if self._shape and (n_envs, horizon) != (expected := (self._shape["n_envs"], self._shape["horizon"])):
            raise UsageError(
                f"This replay takes batches of {expected[0]} envs x {expected[1]} steps. Keep those sizes."
            )
        if self._may_leave_host and not self.gpu and (gpu := gpu_of(batch.valid)):
            self._try_gpu(gpu, batch, reserve())
        if not self._shape:
            self._allocate(self._shape_of(batch), None)
        batch = batch.to(self.gpu) if self.gpu else batch.numpy()
        self._is_consistent = False
        self._storage.append(batch)
        if self._starts and batch.state is not None:
            self._starts.append([self._storage.written - horizon * n_envs + np.arange(n_envs), batch.state])
        before, after = self._available, self._find_available()
        if self._tree:
            self._tree[np.arange(before.start, min(after.start, before.stop)) % self._n_items] = 0
            new = np.arange(max(before.stop, after.start), after.stop)
            self._tree[new % self._n_items] = self._max_priority * self._is_valid(new)
        self._available, self._is_consistent = after, True

    def sample(self, count: int, generator: np.random.Generator, beta: float = 1.0) -> Sample | None:
        """Samples `count` steps or sequences with replacement. Returns None if there are none yet."""
        if (indices := self._sample_indices(count, generator)) is None:
            return None
        storage, weight = self._storage, np.ones(count, np.float32)
        if self._tree:
            priorities = self._tree[indices % self._n_items]
            weight = ((priorities.min() / priorities) ** beta).astype(np.float32)
        if not self._starts:
            positions, weight = placed([indices, weight], self.gpu)
            transitions, returns, discount, n_steps = self._n_step(positions, storage.written)
            current, successor = (
                storage.observations(positions),
                storage.observations(positions + n_steps * storage.n_envs),
            )
            return Sample(indices, weight, transitions.action[0], returns, discount, current, successor)
        host_positions = (
            self._starts.mirror(0, indices) + storage.n_envs * np.arange(self._length + 1)[:, None]
        )
        # Rows in which an env only waited for the others would corrupt the recurrent state, so they go last.
        waits = ~storage.is_valid(host_positions[:-1]) & ~storage.is_first(host_positions[1:])
        order = np.concatenate([waits, np.zeros((1, count), bool)]).argsort(0, kind="stable")
        ends, host_positions = host_positions[-1], np.take_along_axis(host_positions, order, 0)
        sequences, positions, ends, weight = placed([indices, host_positions, ends, weight], self.gpu)
        steps, xp = positions[self._burn_in : -1], namespace(positions)
        transitions, returns, discount, n_steps = self._n_step(steps.ravel(), xp.tile(ends, (len(steps),)))
        weight = xp.tile(weight, (len(steps),)) * (n_steps > 0)
        successor = xp.arange(len(n_steps), device=n_steps.device) + n_steps * count
        history = (
            self._starts.take(sequences)[1],
            storage.transitions(positions[:-1]),
            storage.is_first(host_positions),
        )
        current = storage.observations(positions.ravel())
        return Sample(indices, weight, transitions.action[0], returns, discount, current, successor, history)

    def set_errors(self, indices: Array, errors: Array) -> None:
        """Sets the priorities of the last sample from its errors. Non-finite errors are ignored."""
        if self._tree and (is_finite := np.isfinite(errors)).any():
            sizes = abs(errors[is_finite]).astype(np.float64) + _MIN_ERROR
            priorities = sizes**self.settings.priority_alpha
            self._tree[indices[is_finite] % self._n_items] = priorities
            self._max_priority = max(self._max_priority, float(priorities.max()))

    def state_dict(self) -> dict[str, object]:
        if not self._is_consistent:
            raise RlkitError("The replay was interrupted as it stored a batch. The last checkpoint stands.")
        if self._shape is None:
            return {"shape": None}
        start, stop = self._available.start, self._available.stop
        return {
            "shape": self._shape,
            "storage": self._storage.state_dict(),
            "starts": self._starts and self._starts.state_dict(),
            "priorities": self._tree and [start, self._tree[np.arange(start, stop) % self._n_items]],
            "top_priority": self._max_priority,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The replay's size and priority settings may differ from the saved ones."""
        self._shape, self._available = None, range(0)
        if state["shape"] is None:
            return
        try:
            self._allocate(state["shape"], None)
        except NotEnoughMemoryError as error:
            if not self._spare_gpu:
                raise
            try:
                self._allocate(state["shape"], self._spare_gpu)
            except NotEnoughMemoryError:
                raise error from None
        self._storage.load_state_dict(state["storage"])
        if self._starts:
            self._starts.load_state_dict(state["starts"])
        self._available, self._max_priority = self._find_available(), state["top_priority"]
        if self._tree:
            indices = np.arange(self._available.start, self._available.stop)
            start, saved = state["priorities"] or (0, np.zeros(0))
            priorities = self._max_priority * self._is_valid(indices)
            is_saved = (indices >= start) & (indices < start + len(saved))
            priorities[is_saved] = saved[indices[is_saved] - start]
            self._tree[indices % self._n_items] = priorities

    def _shape_of(self, batch: Batch) -> StorageShape:
        horizon, n_envs = batch.valid.shape
        envs = slice(_ENVS_TO_INSPECT if gpu_of(batch.valid) else None)
        fields = batch.valid & ~batch.terminated, *leaves(batch.observation)
        continues, *observation = to_host([field[:, envs] for field in fields])
        layouts = [frames.layout_of(leaf, continues, self.settings.compress) for leaf in observation]
        state_size = 0 if batch.state is None else batch.state.shape[1]
        return {"n_envs": n_envs, "horizon": horizon, "layouts": layouts, "state_size": state_size}

    def _try_gpu(self, gpu: torch.device, batch: Batch, reserve: int) -> None:
        try:
            if not self._shape:
                self._allocate(self._shape_of(batch), gpu, reserve)
                return
            starts = self._starts and self._starts.copy(self._starts.capacity, gpu)
            self._storage.move_to(gpu, reserve)
            self._starts = starts
        except NotEnoughMemoryError as error:
            self._may_leave_host = False
            warn(f"The replay stays in host memory, which is slower than on {gpu}. {error}")

    def _allocate(self, shape: StorageShape, gpu: torch.device | None, reserve: int = 0) -> None:
        settings, n_envs, horizon = self.settings, shape["n_envs"], shape["horizon"]
        self._length = horizon + (self._burn_in or 0)
        if settings.replay_size < (min_size := n_envs * (self._length + horizon + 1)):
            raise UsageError(
                f"replay_size must be at least {min_size:,}, for two batches of {n_envs} envs x {horizon}, "
                f"not {settings.replay_size:,}. Raise it (--algo.replay-size), or use a shorter horizon."
            )
        n_rows, has_sequences = -(-settings.replay_size // n_envs), self.has_sequences
        self._n_items = n_envs * (n_rows // horizon + 1 if has_sequences else n_rows)
        extra_needs = {"priorities": 9 * self._n_items} if settings.prioritized else {}
        extra_needs |= (
            {"recurrent states": self._n_items * (8 + 4 * shape["state_size"])} if has_sequences else {}
        )
        storage = Storage(self._spec, settings, shape, extra_needs, gpu, reserve)
        start: list[Array] = [np.zeros((), np.int64), np.zeros(shape["state_size"], np.float32)]
        self._starts = RingBuffer(start, self._n_items, gpu=gpu, mirrored=[0]) if has_sequences else None
        self._storage = storage
        self._tree = SumTree(self._n_items) if settings.prioritized else None
        self._shape = shape

    def _find_available(self) -> range:
        storage, starts = self._storage, self._starts
        if not starts:
            return range(storage.oldest, storage.written)
        low, high = max(self._available.start, starts.oldest), starts.written
        while low < high and starts.mirror(0, low) < storage.oldest:
            low += storage.n_envs
        while (
            low < high and starts.mirror(0, high - 1) + (self._length - 1) * storage.n_envs >= storage.written
        ):
            high -= storage.n_envs
        return range(low, high)

    def _is_valid(self, indices: Array) -> Array:
        return np.ones(len(indices), bool) if self._starts else self._storage.is_valid(indices)

    def _sample_indices(self, count: int, generator: np.random.Generator) -> Array | None:
        low, high = self._available.start, self._available.stop
        if low == high or (self._tree and not self._tree.total):
            return None
        if self._tree:
            slots = self._tree.find((np.arange(count) + generator.random(count)) / count)
            return low + (slots - low) % self._n_items  # type: ignore[no-any-return]
        indices = generator.integers(low, high, count)
        for _ in range(30):
            if not (is_invalid := ~self._is_valid(indices)).any():
                return indices
            indices[is_invalid] = generator.integers(low, high, np.count_nonzero(is_invalid))
        valid = low + np.flatnonzero(self._is_valid(np.arange(low, high)))
        return generator.choice(valid, count) if len(valid) else None

    def _n_step(
        self, positions: ArrayOrTensor, end: ArrayOrTensor | int
    ) -> tuple[Transitions, ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """Returns the windows [n, N] that start at `positions`, and their n-step returns up to `end`."""
        settings, xp = self.settings, namespace(positions)
        window = (
            positions + self._storage.n_envs * xp.arange(settings.n_step, device=positions.device)[:, None]
        )
        transitions = self._storage.transitions(window)
        reward = transitions.reward.clip(-1, 1) if settings.clip_rewards else transitions.reward
        discount = xp.pow(float(settings.gamma), transitions.duration)
        valid = transitions.valid & (window < end)
        return transitions, *n_step_returns(
            reward, discount, transitions.terminated, transitions.truncated, valid
        )


def n_step_returns(
    reward: ArrayOrTensor,
    discount: ArrayOrTensor,
    terminated: ArrayOrTensor,
    truncated: ArrayOrTensor,
    valid: Any,
) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
    """Returns the discounted reward sum, the bootstrap discount and the length of each window [n, N].

    A window is cut at the end of an episode and before an invalid row.
    """
    xp, is_cut = namespace(reward), ~valid
    is_cut[1:] |= (terminated | truncated)[:-1]
    is_used = is_cut.cumsum(0) == 0
    discounts = xp.where(is_used, discount * ~terminated, 1).cumprod(0)
    reward = xp.where(is_used, reward, 0)
    return reward[0] + (reward[1:] * discounts[:-1]).sum(0), discounts[-1], is_used.sum(0)
