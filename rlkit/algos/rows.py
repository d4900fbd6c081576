"""A batch as flat rows, for on-policy algos."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlkit.buffers import Array, Batch, leaves, require_memory, to_device


class Rows:
    """Row t of env b is number t * B + b. They are tensors on `device`, or arrays if it is None."""

    def __init__(self, batch: Batch, device: torch.device | None, minibatch_size: int) -> None:
        self._device, self._n_envs = device, batch.valid.shape[1]
        # Near-equal parts, so that no gradient step rests on a few leftovers.
        self.minibatch_size = math.ceil(batch.valid.size / math.ceil(batch.valid.size / minibatch_size))
        self.valid = np.flatnonzero(batch.valid)
        self.raw_observation = [_flat(leaf) for leaf in leaves(batch.observation)]
        if device and device.type == "cuda":
            needs = {"observation": sum(leaf.nbytes for leaf in self.raw_observation)}
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch on the GPU", needs, advice, device=device)
        self._observation = [self.place(leaf) for leaf in self.raw_observation]
        self._mask = None if batch.mask is None else self.place(_flat(batch.mask))
        self._action = self.place(_flat(batch.action))

    def place(self, array: Array) -> Any:
        """`array` where the rows are. On the CPU that copies nothing."""
        return to_device(array, self._device) if self._device else array

    def pick(self, column: Any, picked: Any) -> Any:
        return column.index_select(0, picked) if self._device else column.take(picked, 0)

    def take(self, picked: Any) -> tuple[list[Any], Any, Any]:
        """The observation's leaves, the mask and the action of these rows."""
        mask = None if self._mask is None else self.pick(self._mask, picked)
        return [self.pick(leaf, picked) for leaf in self._observation], mask, self.pick(self._action, picked)

    def minibatches(self, generator: np.random.Generator) -> list[Any]:
        """Each valid row once, in near-equal parts of at most `minibatch_size`."""
        shuffled, total = self.place(generator.permutation(self.valid)), len(self.valid)
        parts = math.ceil(total / self.minibatch_size)
        return [shuffled[total * i // parts : total * (i + 1) // parts] for i in range(parts)]

    def scored(self, score: Callable[..., tuple[Any, Any, Any]]) -> tuple[Array, Array]:
        """The actions' log-probabilities [T, B] and the values [T + 1, B], a minibatch at a time."""
        n_actions, n_rows = len(self._action), len(self._observation[0])
        # The last B rows have no action, and only their values are used, so any action will do.
        action_rows = self.place(np.arange(n_rows) % n_actions)
        log_probs, values = [], []
        for start in range(0, n_rows, self.minibatch_size):
            rows = slice(start, start + self.minibatch_size)
            mask = None if self._mask is None else self._mask[rows]
            action = self.pick(self._action, action_rows[rows])
            log_prob, _, value = score([leaf[rows] for leaf in self._observation], mask, action)
            log_probs.append(log_prob)
            values.append(value)
        log_prob, value = (
            (torch.cat(parts).numpy(force=True) if self._device else np.concatenate(parts)).reshape(
                -1, self._n_envs
            )
            for parts in (log_probs, values)
        )
        return log_prob[:-1], value


def _flat(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
