"""A batch as flat rows on the agent's device, for on-policy algos."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlkit.agents import ActorCriticAgent
from rlkit.buffers import Array, Batch, leaves, require_memory, to_device


class Rows:
    """Row t of env b is number t * B + b. On the CPU nothing is copied."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._device, self._n_envs = device, batch.valid.shape[1]
        self.valid = np.flatnonzero(batch.valid)
        self.raw_observation = [_flat(leaf) for leaf in leaves(batch.observation)]
        if device.type == "cuda":
            needs = {"observation": sum(leaf.nbytes for leaf in self.raw_observation)}
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch on the GPU", needs, advice, device=device)
        self._observation = [self.tensor(leaf) for leaf in self.raw_observation]
        self._mask = None if batch.mask is None else self.tensor(_flat(batch.mask))
        self._action = self.tensor(_flat(batch.action))

    def tensor(self, array: Array) -> Tensor:
        return to_device(array, self._device)

    def take(self, picked: Tensor) -> tuple[list[Tensor], Tensor | None, Tensor]:
        """The observation's leaves, the mask and the action of these rows."""
        mask = None if self._mask is None else self._mask.index_select(0, picked)
        observation = [leaf.index_select(0, picked) for leaf in self._observation]
        return observation, mask, self._action.index_select(0, picked)

    def minibatches(self, epochs: int, size: int, generator: np.random.Generator) -> Iterator[Tensor]:
        """Each valid row once an epoch, in near-equal parts, so that no step rests on a few leftovers."""
        for _ in range(epochs):
            shuffled = self.tensor(generator.permutation(self.valid))
            yield from shuffled.tensor_split(math.ceil(len(self.valid) / size))

    def scored(self, agent: ActorCriticAgent, size: int) -> tuple[Tensor, Array]:
        """The actions' log-probabilities [T * B] and the values [T + 1, B], `size` rows at a time."""
        n_actions, n_rows = len(self._action), len(self._observation[0])
        log_probs, values = [], []
        # Without gradients, twice a minibatch takes no more memory than a gradient step.
        for start in range(0, n_rows, 2 * size):
            end = start + 2 * size
            outputs, value = agent([leaf[start:end] for leaf in self._observation])
            values.append(value)
            if start < n_actions:
                action = self._action[start:end]
                mask = None if self._mask is None else self._mask[start : start + len(action)]
                log_probs.append(agent.distribution.score(outputs[: len(action)], mask, action)[0])
        return torch.cat(log_probs), torch.cat(values).float().numpy(force=True).reshape(-1, self._n_envs)


def _flat(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
