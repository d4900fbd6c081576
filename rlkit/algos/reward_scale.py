"""Reward normalisation."""

import math
from typing import Any

import numpy as np

from rlkit.algos.returns import discounted_sums
from rlkit.buffers import Array, Batch
from rlkit.system import ranks


class RewardScale:
    """Divides rewards by the root mean square of the discounted return, so that values stay near 1.

    The standard deviation would be 0 where all returns are equal, and would call for clipping,
    which changes the best policy.
    """

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.sum_of_squares = 0.0
        self.count = 0
        self.running: Array = np.zeros(0)
        """The discounted return so far in each column's episode."""

    def state_dict(self) -> dict[str, Any]:
        return {"sum_of_squares": self.sum_of_squares, "count": self.count, "running": self.running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sum_of_squares, self.count = state["sum_of_squares"], state["count"]
        self.running = state["running"]

    def __call__(self, batch: Batch) -> Array:
        """Take the batch into the statistics, and give its scaled rewards."""
        discount = np.broadcast_to(batch.discount(self.gamma), batch.valid.shape)
        own = batch.reward, batch.terminated | batch.truncated, batch.valid, discount
        # Over every rank's columns, so that all of them have the same state.
        reward, ended, valid, discount = (np.hstack(each) for each in zip(*ranks.gathered(own), strict=True))
        if len(self.running) != reward.shape[1]:
            self.running = np.zeros(reward.shape[1])
        sums, self.running = discounted_sums(reward, ended, valid, discount, self.running)
        self.sum_of_squares += float(np.square(sums[valid]).sum())
        self.count += int(np.count_nonzero(valid))
        scale = math.sqrt(self.sum_of_squares / self.count) if self.sum_of_squares else 1.0
        return (batch.reward / np.float64(scale)).astype(np.float32)
