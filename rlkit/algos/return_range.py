"""How large returns get, which is what a categorical Q-function's atoms have to cover."""

from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch


class ReturnRange:
    """The least and the most discounted sum of any run of rewards so far.

    A run ends at a termination, and goes on through a truncation, as a value that is bootstrapped does.
    """

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._running: Array = np.zeros((2, 0))
        """For each env, the least and the most sum of the runs that are still open."""

    def add(self, batch: Batch, reward: Array, gamma: float) -> None:
        if self._running.shape[1] != reward.shape[1]:
            self._running = np.zeros((2, reward.shape[1]))
        rewards, discounts = np.where(batch.valid, reward, 0), np.where(batch.valid, batch.discount(gamma), 1)
        low, high = self._running
        for paid, discount, goes_on in zip(rewards, discounts, ~batch.terminated, strict=True):
            low, high = np.minimum(paid + discount * low, 0), np.maximum(paid + discount * high, 0)
            self.low, self.high = min(self.low, float(low.min())), max(self.high, float(high.max()))
            low, high = low * goes_on, high * goes_on
        self._running = np.stack([low, high])

    def state_dict(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "running": self._running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.low, self.high, self._running = state["low"], state["high"], state["running"]
