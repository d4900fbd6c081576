"""A batch as flat rows, for on-policy algos."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlkit.buffers import Array, Batch, leaves, require_memory, to_device


class Rows:
    """Row t of env b is number t * B + b. They are tensors on `device`, or arrays if it is None."""

    def __init__(self, batch: Batch, device: torch.device | None) -> None:
        self._device, self._n_envs = device, batch.valid.shape[1]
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

    def minibatches(self, size: int, generator: np.random.Generator) -> list[Any]:
        """Each valid row once, in near-equal parts, so that no step rests on a few leftovers."""
        shuffled, total = self.place(generator.permutation(self.valid)), len(self.valid)
        parts = math.ceil(total / size)
        return [shuffled[total * i // parts : total * (i + 1) // parts] for i in range(parts)]

    def scored(self, score: Callable[..., tuple[Any, Any, Any]], size: int) -> tuple[Array, Array]:
        """The actions' log-probabilities [T * B] and the values [T + 1, B], `size` rows at a time."""
        n_actions, n_rows = len(self._action), len(self._observation[0])
        results = np.empty((2, n_rows), np.float32)
        for start in range(0, n_rows, size):
            rows = slice(start, min(start + size, n_rows))
            # The last B rows have no action, and only their values are used, so any action will do.
            action = self.pick(self._action, self.place(np.arange(rows.start, rows.stop) % n_actions))
            mask = None if self._mask is None else self._mask[rows]
            log_prob, _, value = score([leaf[rows] for leaf in self._observation], mask, action)
            for result, part in zip(results, (log_prob, value), strict=True):
                result[rows] = part.float().numpy(force=True) if self._device else part
        return results[0, :n_actions], results[1].reshape(-1, self._n_envs)


def _flat(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
