"""Drawing steps or sequences from what has been stored, with their n-step returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit.adapters import EnvSpec
from rlkit.buffers import Array, Batch, leaves
from rlkit.buffers.arrays import namespace, to_host
from rlkit.errors import NotEnoughMemoryError, RlkitError, UsageError, warn
from rlkit.replay import frames
from rlkit.replay.ring import RingBuffer, gpu_of, placed
from rlkit.replay.storage import Observations, ReplaySettings, Storage, Transitions
from rlkit.replay.sum_tree import SumTree

_MIN_ERROR = 1e-6
# Of a first batch on a GPU, so many envs are downloaded to look for stacks of frames.
_ENVS_TO_LOOK_AT = 64


class Sample(NamedTuple):
    """N steps. Each one's target is `returns + discount * value(successor)`.

    The fields lie where the replay does, as arrays or as tensors on its GPU, unless they are an `Array`.
    """

    units: Array
    """The numbers of the steps or sequences that were drawn, for `set_errors`."""
    weight: Any
    """What undoes the bias of priorities, at most 1. It is 0 for a sequence's invalid rows."""
    action: Any
    returns: Any
    discount: Any
    seen: Observations
    successor: Any
    """`Observations`. For n sequences, `seen` is instead the rows of the burn-in, of the steps and one more,
    flat with time first; and this is the index of each step's successor among those after the burn-in."""
    history: tuple[Any, Transitions, Array] | None = None
    """For sequences: the stored states [n, S], what was done in all rows but the last [L, n], and which
    rows are first [L + 1, n]."""


class Replay:
    """Holds single steps, or with `burn_in` sequences. It is sized, and checked again, at the first batch.

    A sequence starts at a batch's first row, where the sampler gives the recurrent state. It has `burn_in`
    rows and then `horizon` steps to learn from, so each step is learned from in exactly one.

    It lies in host memory. Once batches come on a GPU it lies there instead, if it fits and is neither
    compressed nor on a disk. `gpu` is the learner's, which may take what is too large for the host.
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
        self._is_whole = True
        self._spec, self.settings, self._burn_in = spec, settings, burn_in
        self.has_sequences = burn_in is not None
        self._shape: dict[str, Any] | None = None
        self._drawable, self._top_priority = range(0), 1.0
        self._storage: Storage
        self._starts: RingBuffer | None

    def __len__(self) -> int:
        """The rows that it holds, of all envs."""
        return self._storage.written - self._storage.oldest if self._shape else 0

    @property
    def gpu(self) -> torch.device | None:
        """Where it lies, unless that is the host."""
        return self._storage.gpu if self._shape else None

    def append(self, batch: Batch, reserve: Callable[[], int] = int) -> None:
        """`reserve` gives the bytes that learning needs, which it leaves free on a GPU."""
        horizon, n_envs = batch.valid.shape
        if self._shape and (n_envs, horizon) != (ours := (self._shape["n_envs"], self._shape["horizon"])):
            raise UsageError(
                f"This replay takes batches of {ours[0]} envs x {ours[1]} steps. Keep those sizes."
            )
        if self._may_leave_host and not self.gpu and (gpu := gpu_of(batch.valid)):
            self._try_gpu(gpu, batch, reserve())
        if not self._shape:
            self._allocate(self._shape_of(batch), None)
        batch = batch.to(self.gpu) if self.gpu else batch.numpy()
        self._is_whole = False
        self._storage.append(batch)
        if self._starts and batch.state is not None:
            self._starts.append([self._storage.written - horizon * n_envs + np.arange(n_envs), batch.state])
        before, now = self._drawable, self._find_drawable()
        if self._tree:
            self._tree[np.arange(before.start, min(now.start, before.stop)) % self._n_units] = 0
            new = np.arange(max(before.stop, now.start), now.stop)
            self._tree[new % self._n_units] = self._top_priority * self._is_valid(new)
        self._drawable, self._is_whole = now, True

    def sample(self, count: int, generator: np.random.Generator, beta: float = 1.0) -> Sample | None:
        """`count` steps or sequences, drawn with replacement. None while there are none."""
        if (units := self._draw(count, generator)) is None:
            return None
        storage, weight = self._storage, np.ones(count, np.float32)
        if self._tree:
            priorities = self._tree[units % self._n_units]
            weight = ((priorities.min() / priorities) ** beta).astype(np.float32)
        if not self._starts:
            items, weight = placed([units, weight], self.gpu)
            taken, returns, discount, ahead = self._n_step(items, storage.written)
            seen, successor = (
                storage.observations(items),
                storage.observations(items + ahead * storage.n_envs),
            )
            return Sample(units, weight, taken.action[0], returns, discount, seen, successor)
        rows = self._starts.mirror(0, units) + storage.n_envs * np.arange(self._length + 1)[:, None]
        # Rows in which an env only waited for the others would mislead a memory, so they go last.
        waits = ~storage.is_valid(rows[:-1]) & ~storage.is_first(rows[1:])
        order = np.concatenate([waits, np.zeros((1, count), bool)]).argsort(0, kind="stable")
        ends, rows = rows[-1], np.take_along_axis(rows, order, 0)
        sequences, items, ends, weight = placed([units, rows, ends, weight], self.gpu)
        steps, xp = items[self._burn_in : -1], namespace(items)
        taken, returns, discount, ahead = self._n_step(steps.ravel(), xp.tile(ends, (len(steps),)))
        weight = xp.tile(weight, (len(steps),)) * (ahead > 0)
        successor = xp.arange(len(ahead), device=ahead.device) + ahead * count
        history = self._starts.take(sequences)[1], storage.transitions(items[:-1]), storage.is_first(rows)
        seen = storage.observations(items.ravel())
        return Sample(units, weight, taken.action[0], returns, discount, seen, successor, history)

    def set_errors(self, units: Array, errors: Array) -> None:
        """Set the priorities of the last sample's units. One that is not finite is left as it was."""
        if self._tree and (is_finite := np.isfinite(errors)).any():
            sizes = abs(errors[is_finite]).astype(np.float64) + _MIN_ERROR
            priorities = sizes**self.settings.priority_alpha
            self._tree[units[is_finite] % self._n_units] = priorities
            self._top_priority = max(self._top_priority, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        if not self._is_whole:
            raise RlkitError("The replay was interrupted as it stored a batch. The last checkpoint stands.")
        if self._shape is None:
            return {"shape": None}
        start, stop = self._drawable.start, self._drawable.stop
        return {
            "shape": self._shape,
            "storage": self._storage.state_dict(),
            "starts": self._starts and self._starts.state_dict(),
            "priorities": self._tree and [start, self._tree[np.arange(start, stop) % self._n_units]],
            "top_priority": self._top_priority,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Its size and its priorities' settings may differ from those that it was saved with."""
        self._shape, self._drawable = None, range(0)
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
        self._drawable, self._top_priority = self._find_drawable(), state["top_priority"]
        if self._tree:
            units = np.arange(self._drawable.start, self._drawable.stop)
            start, saved = state["priorities"] or (0, np.zeros(0))
            priorities = self._top_priority * self._is_valid(units)
            is_saved = (units >= start) & (units < start + len(saved))
            priorities[is_saved] = saved[units[is_saved] - start]
            self._tree[units % self._n_units] = priorities

    def _shape_of(self, batch: Batch) -> dict[str, Any]:
        horizon, n_envs = batch.valid.shape
        some = slice(_ENVS_TO_LOOK_AT if gpu_of(batch.valid) else None)
        fields = batch.valid & ~batch.terminated, *leaves(batch.observation)
        goes_on, *observation = to_host([field[:, some] for field in fields])
        layouts = [frames.layout_of(leaf, goes_on, self.settings.compress) for leaf in observation]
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

    def _allocate(self, shape: dict[str, Any], gpu: torch.device | None, reserve: int = 0) -> None:
        settings, n_envs, horizon = self.settings, shape["n_envs"], shape["horizon"]
        self._length = horizon + (self._burn_in or 0)
        if settings.replay_size < (least := n_envs * (self._length + horizon + 1)):
            raise UsageError(
                f"replay_size must be at least {least:,}, for two batches of {n_envs} envs x {horizon}, "
                f"not {settings.replay_size:,}. Raise it (--algo.replay-size), or use a shorter horizon."
            )
        n_rows, has_sequences = -(-settings.replay_size // n_envs), self.has_sequences
        self._n_units = n_envs * (n_rows // horizon + 1 if has_sequences else n_rows)
        also = {"priorities": 9 * self._n_units} if settings.prioritized else {}
        also |= {"recurrent states": self._n_units * (8 + 4 * shape["state_size"])} if has_sequences else {}
        storage = Storage(self._spec, settings, shape, also, gpu, reserve)
        start = [np.zeros((), np.int64), np.zeros(shape["state_size"], np.float32)]
        self._starts = RingBuffer(start, self._n_units, gpu=gpu, mirrored=[0]) if has_sequences else None
        self._storage = storage
        self._tree = SumTree(self._n_units) if settings.prioritized else None
        self._shape = shape

    def _find_drawable(self) -> range:
        storage, starts = self._storage, self._starts
        if not starts:
            return range(storage.oldest, storage.written)
        low, high = max(self._drawable.start, starts.oldest), starts.written
        while low < high and starts.mirror(0, low) < storage.oldest:
            low += storage.n_envs
        while (
            low < high and starts.mirror(0, high - 1) + (self._length - 1) * storage.n_envs >= storage.written
        ):
            high -= storage.n_envs
        return range(low, high)

    def _is_valid(self, units: Array) -> Array:
        return np.ones(len(units), bool) if self._starts else self._storage.is_valid(units)

    def _draw(self, count: int, generator: np.random.Generator) -> Array | None:
        low, high = self._drawable.start, self._drawable.stop
        if low == high or (self._tree and not self._tree.total):
            return None
        if self._tree:
            places = self._tree.find((np.arange(count) + generator.random(count)) / count)
            return low + (places - low) % self._n_units  # type: ignore[no-any-return]
        units = generator.integers(low, high, count)
        for _ in range(30):
            if not (is_invalid := ~self._is_valid(units)).any():
                return units
            units[is_invalid] = generator.integers(low, high, np.count_nonzero(is_invalid))
        valid = low + np.flatnonzero(self._is_valid(np.arange(low, high)))
        return generator.choice(valid, count) if len(valid) else None

    def _n_step(self, items: Any, end: Any) -> tuple[Transitions, Any, Any, Any]:
        """The rows [n, N] from these items on, and `n_step_returns` over those before the item `end`."""
        settings, xp = self.settings, namespace(items)
        window = items + self._storage.n_envs * xp.arange(settings.n_step, device=items.device)[:, None]
        taken = self._storage.transitions(window)
        reward = taken.reward.clip(-1, 1) if settings.clip_rewards else taken.reward
        discount, valid = xp.pow(float(settings.gamma), taken.duration), taken.valid & (window < end)
        return taken, *n_step_returns(reward, discount, taken.terminated, taken.truncated, valid)


def n_step_returns(
    reward: Any, discount: Any, terminated: Any, truncated: Any, valid: Any
) -> tuple[Any, Any, Any]:
    """For windows of rows [n, N]: the discounted sum of the rewards, the discount of the value to bootstrap
    from, and how many rows ahead that is. A window is cut at an episode's end and before an invalid row."""
    xp, is_cut = namespace(reward), ~valid
    is_cut[1:] |= (terminated | truncated)[:-1]
    is_used = is_cut.cumsum(0) == 0
    after = xp.where(is_used, discount * ~terminated, 1).cumprod(0)
    reward = xp.where(is_used, reward, 0)
    return reward[0] + (reward[1:] * after[:-1]).sum(0), after[-1], is_used.sum(0)
