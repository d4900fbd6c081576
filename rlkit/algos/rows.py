"""A batch as flat rows, for on-policy algos."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit.agents import NetworkAgent
from rlkit.buffers import Array, Batch, Tree, leaves, require_memory, to_device


class Minibatch(NamedTuple):
    rows: Any
    weight: Any
    """Each row's share of the loss. Rows that are there only to keep a shape or a sequence whole have 0."""
    counted: Any
    """An index of the other rows."""
    past: Any = None


class Rows:
    """Row t of env b is number t * B + b. They are tensors on `device`, or arrays if it is None."""

    def __init__(
        self, batch: Batch, device: torch.device | None, minibatch_size: int, at_once: int | None = None
    ) -> None:
        """`at_once` is the most rows that may go through the network together."""
        self._device, self._n_envs = device, batch.valid.shape[1]
        # Near-equal parts, so that no gradient step rests on a few leftovers.
        self.minibatch_size = _part_size(batch.valid.size, minibatch_size)
        self._at_once = _part_size(self.minibatch_size, at_once or minibatch_size)
        self.valid = np.flatnonzero(batch.valid)
        self.raw_observation = [flat(leaf) for leaf in leaves(batch.observation)]
        self.raw_mask = None if batch.mask is None else flat(batch.mask)
        if device and device.type == "cuda":
            needs = {"observation": sum(leaf.nbytes for leaf in self.raw_observation)}
            needs["mask"] = 0 if self.raw_mask is None else self.raw_mask.nbytes
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch on the GPU", needs, advice, device=device)
        self._observation = [self.place(leaf) for leaf in self.raw_observation]
        self._mask = None if self.raw_mask is None else self.place(self.raw_mask)
        # Only the values of the other rows are used, so any action that is in the space will do for them.
        sources = np.full(batch.first.size, self.valid[0])
        sources[self.valid] = self.valid
        self._action = [self.place(flat(leaf)[sources]) for leaf in leaves(batch.action)]
        self._has_leaves = isinstance(batch.action, Tree)
        self._positions = self.place(np.arange(self._at_once))

    def place(self, array: Array) -> Any:
        """`array` where the rows are. On the CPU that copies nothing."""
        return to_device(array, self._device) if self._device else array

    def pick(self, column: Any, picked: Any) -> Any:
        if isinstance(picked, slice):
            return column[picked]
        return column.index_select(0, picked) if self._device else column.take(picked, 0)

    def take(self, picked: Any) -> tuple[list[Any], Any, Any]:
        """The observation's leaves, the mask and the action of these rows."""
        mask = None if self._mask is None else self.pick(self._mask, picked)
        action = [self.pick(leaf, picked) for leaf in self._action]
        observation = [self.pick(leaf, picked) for leaf in self._observation]
        return observation, mask, action if self._has_leaves else action[0]

    def minibatches(self, generator: np.random.Generator) -> list[Any]:
        """Each valid row once, in near-equal parts of at most `minibatch_size`."""
        return _parts(self.place(generator.permutation(self.valid)), self.minibatch_size)

    def microbatches(self, picked: Any) -> list[Any]:
        """A minibatch in parts whose activations fit in memory."""
        return [picked] if len(picked) <= self._at_once else _parts(picked, self._at_once)

    def steps_in(self, picked: Any) -> int:
        return len(picked)

    def padded(self, picked: Any) -> Minibatch:
        """One of the `microbatches`, always in the same shape, so that it can be compiled or captured."""
        size = len(picked)
        return Minibatch(picked[self._positions % size], (self._positions < size) / size, slice(size))

    def scored(self, score: Callable[..., tuple[Any, Any, Any]]) -> tuple[Array, Array]:
        """The actions' log-probabilities [T, B] and the values [T + 1, B], a part at a time."""
        size = self._at_once
        parts = [score(*self.take(slice(i, i + size))) for i in range(0, len(self._observation[0]), size)]
        log_prob, _, value = (
            torch.cat(column).numpy(force=True) if self._device else np.concatenate(column)
            for column in zip(*parts, strict=True)
        )
        return log_prob.reshape(-1, self._n_envs)[:-1], value.reshape(-1, self._n_envs)


class Sequences(Rows):
    """For a recurrent agent. A minibatch is as many whole columns as fit in its size, and at least one."""

    def __init__(
        self, batch: Batch, agent: NetworkAgent, minibatch_size: int, at_once: int | None = None
    ) -> None:
        super().__init__(batch, agent.device, minibatch_size)
        self._batch, self._agent, self._horizon = batch, agent, len(batch.valid)
        self._width = max(1, minibatch_size // self._horizon)
        self._at_once = max(1, (at_once or minibatch_size) // self._horizon)

    def minibatches(self, generator: np.random.Generator) -> list[Any]:
        return _parts(generator.permutation(np.flatnonzero(self._batch.valid.any(0))), self._width)

    def steps_in(self, picked: Any) -> int:
        return int(np.count_nonzero(self._batch.valid[:, picked]))

    def padded(self, picked: Any) -> Minibatch:
        rows, past = self._along(picked, self._horizon)
        valid = self._batch.valid[:, picked].ravel()
        weight = (valid / valid.sum()).astype(np.float32)
        return Minibatch(rows, self.place(weight), self.place(np.flatnonzero(valid)), past)

    def scored(self, score: Callable[..., tuple[Any, Any, Any]]) -> tuple[Array, Array]:
        parts = []
        for columns in _parts(np.arange(self._n_envs), self._at_once):
            rows, past = self._along(columns, self._horizon + 1)
            parts.append(torch.stack(score(*self.take(rows), past)).view(3, -1, len(columns)))
        log_prob, _, value = torch.cat(parts, 2).numpy(force=True)
        return log_prob[:-1], value

    def _along(self, columns: Array, length: int) -> tuple[Any, Any]:
        batch, before = self._batch, (slice(length - 1), columns)
        assert batch.state is not None
        first = batch.first[:length, columns]
        past = self._agent.past_along(batch.state[columns], first, batch.action[before], batch.reward[before])
        return self.place((np.arange(length)[:, None] * self._n_envs + columns).ravel()), past


def flat(array: Array) -> Array:
    """[T, B, ...] as [T * B, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _part_size(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def _parts(items: Any, most: int) -> list[Any]:
    total, count = len(items), math.ceil(len(items) / most)
    return [items[total * i // count : total * (i + 1) // count] for i in range(count)]
