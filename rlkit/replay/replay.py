"""Drawing steps or sequences from what has been stored, with their n-step returns."""

from typing import Any, NamedTuple

import numpy as np

from rlkit.adapters import EnvSpec
from rlkit.buffers import Array, Batch, leaves
from rlkit.errors import RlkitError, UsageError
from rlkit.replay import frames
from rlkit.replay.ring import Ring
from rlkit.replay.settings import ReplaySettings
from rlkit.replay.storage import Seen, Storage, Taken
from rlkit.replay.sum_tree import SumTree

_LEAST_ERROR = 1e-6


class Sample(NamedTuple):
    """N steps. Each one's target is `returns + discount * value(successor)`."""

    units: Array
    """The numbers of the steps or sequences that were drawn, for `set_errors`."""
    weight: Any
    """What undoes the bias of priorities, at most 1. It is 0 for a sequence's invalid rows."""
    action: Any
    returns: Any
    discount: Any
    seen: Seen
    successor: Any
    """A `Seen`. For n sequences, `seen` is instead the rows of the burn-in, of the steps and one more, flat
    with time first; and this is the index of each step's successor among those after the burn-in."""
    history: tuple[Array, Taken] | None = None
    """For sequences: the stored states [n, S], and what was done in all rows but the last [L, n]."""


class Replay:
    """Holds single steps, or with `burn_in` sequences. It is sized, and checked again, at the first batch.

    A sequence starts at a batch's first row, where the sampler gives the recurrent state. It has `burn_in`
    rows and then `horizon` steps to learn from, so each step is learned from in exactly one.
    """

    def __init__(self, spec: EnvSpec, settings: ReplaySettings, burn_in: int | None = None) -> None:
        self.least_bytes = Storage.check_memory(spec, settings)
        self._is_whole = True
        self._spec, self._settings, self._burn_in = spec, settings, burn_in
        self.has_sequences = burn_in is not None
        self._shape: dict[str, Any] | None = None
        self._drawable, self._top_priority = range(0), 1.0

    def __len__(self) -> int:
        """The rows that it holds, of all envs."""
        return self._storage.written - self._storage.oldest if self._shape else 0

    def append(self, batch: Batch) -> None:
        horizon, n_envs = batch.valid.shape
        if self._shape is None:
            layouts = [
                frames.layout_of(leaf, batch, self._settings.compress) for leaf in leaves(batch.observation)
            ]
            state_size = 0 if batch.state is None else batch.state.shape[1]
            self._allocate(
                {"n_envs": n_envs, "horizon": horizon, "layouts": layouts, "state_size": state_size}
            )
        elif (n_envs, horizon) != (ours := (self._shape["n_envs"], self._shape["horizon"])):
            raise UsageError(
                f"This replay takes batches of {ours[0]} envs x {ours[1]} steps. Keep those sizes."
            )
        self._is_whole = False
        self._storage.append(batch)
        if self._starts and batch.state is not None:
            self._starts.append([self._storage.written - batch.valid.size + np.arange(n_envs), batch.state])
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
            taken, returns, discount, ahead = self._n_step(units, storage.written)
            seen, successor = storage.seen(units), storage.seen(units + ahead * storage.n_envs)
            return Sample(units, weight, taken.action[0], returns, discount, seen, successor)
        starts, states = self._starts.take(units)
        items = starts + storage.n_envs * np.arange(self._length + 1)[:, None]
        steps = items[self._burn_in : -1]
        taken, returns, discount, ahead = self._n_step(steps.ravel(), np.tile(items[-1], len(steps)))
        weight = np.tile(weight, len(steps)) * taken.valid[0]
        successor = np.arange(steps.size) + ahead * count
        history = states, storage.taken(items[:-1])
        seen = storage.seen(items.ravel())
        return Sample(units, weight, taken.action[0], returns, discount, seen, successor, history)

    def set_errors(self, units: Array, errors: Array) -> None:
        """Set the priorities of the last sample's units. One that is not finite is left as it was."""
        if self._tree and (is_finite := np.isfinite(errors)).any():
            sizes = abs(errors[is_finite]).astype(np.float64) + _LEAST_ERROR
            priorities = sizes**self._settings.priority_alpha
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
        self._allocate(state["shape"])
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

    def _allocate(self, shape: dict[str, Any]) -> None:
        settings, n_envs, horizon = self._settings, shape["n_envs"], shape["horizon"]
        self._length = horizon + (self._burn_in or 0)
        if settings.replay_size < (least := n_envs * (self._length + horizon + 1)):
            raise UsageError(
                f"replay_size must be at least {least:,}, for two batches of {n_envs} envs x {horizon}."
            )
        n_rows, has_sequences = -(-settings.replay_size // n_envs), self.has_sequences
        self._n_units = n_envs * (n_rows // horizon + 1 if has_sequences else n_rows)
        also = {"priorities": 9 * self._n_units} if settings.prioritized else {}
        also |= {"recurrent states": self._n_units * (8 + 4 * shape["state_size"])} if has_sequences else {}
        self._storage = Storage(self._spec, settings, shape, also)
        start = [np.zeros((), np.int64), np.zeros(shape["state_size"], np.float32)]
        self._starts = Ring(start, self._n_units) if has_sequences else None
        self._tree = SumTree(self._n_units) if settings.prioritized else None
        self._shape = shape

    def _find_drawable(self) -> range:
        storage, starts = self._storage, self._starts
        if not starts:
            return range(storage.oldest, storage.written)
        low, high = max(self._drawable.start, starts.oldest), starts.written
        while low < high and starts.between(low, low + 1)[0] < storage.oldest:
            low += storage.n_envs
        while (
            low < high
            and starts.between(high - 1, high)[0] + (self._length - 1) * storage.n_envs >= storage.written
        ):
            high -= storage.n_envs
        return range(low, high)

    def _is_valid(self, units: Array) -> Array:
        return np.ones(len(units), bool) if self._starts else self._storage.taken(units).valid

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

    def _n_step(self, items: Array, end: Any) -> tuple[Taken, Array, Array, Array]:
        """The rows [n, N] from these items on, and `n_step_returns` over those before the item `end`."""
        settings = self._settings
        window = items + self._storage.n_envs * np.arange(settings.n_step)[:, None]
        taken = self._storage.taken(window)
        reward = taken.reward.clip(-1, 1) if settings.clip_rewards else taken.reward
        discount, valid = np.float32(settings.gamma) ** taken.duration, taken.valid & (window < end)
        return taken, *n_step_returns(reward, discount, taken.terminated, taken.truncated, valid)


def n_step_returns(
    reward: Array, discount: Array, terminated: Array, truncated: Array, valid: Array
) -> tuple[Array, Array, Array]:
    """For windows of rows [n, N]: the discounted sum of the rewards, the discount of the value to bootstrap
    from, and how many rows ahead that is. A window is cut at an episode's end and before an invalid row."""
    is_used = valid.copy()
    is_used[1:] &= ~(terminated | truncated)[:-1]
    is_used = np.logical_and.accumulate(is_used)
    after = np.where(is_used, discount * ~terminated, 1).cumprod(0)
    reward = np.where(is_used, reward, 0)
    return reward[0] + (reward[1:] * after[:-1]).sum(0), after[-1], is_used.sum(0)
