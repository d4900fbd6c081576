"""How large returns get, which is what a categorical Q-function's atoms have to cover."""

from typing import Any

import numpy as np

from rlkit.buffers import Batch
from rlkit.system.arrays import namespace, placed_like, to_host, widened

_SIGNS = np.array([[-1.0], [1.0]])


class ReturnRange:
    """The least and the most discounted sum of any run of rewards so far.

    A run ends at a termination, and goes on through a truncation, as a value that is bootstrapped does.
    """

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._running: Any = np.zeros((2, 0))
        """For each env, the least sum of the runs that are still open, negated, and the most."""

    def add(self, batch: Batch, reward: Any, gamma: float) -> None:
        xp, running = namespace(reward), self._running
        if running.shape[1] != reward.shape[1]:
            running = np.zeros((2, reward.shape[1]))
        if namespace(running) is not xp or running.device != reward.device:
            running = placed_like(to_host([running])[0], reward)
        paid = widened(xp.where(batch.valid, reward, 0))
        discounts, sums = xp.where(batch.valid, batch.discount(gamma), 1.0), []
        rows = zip(xp.stack([-paid, paid], 1), discounts, ~batch.terminated, strict=True)
        for both_signs, discount, goes_on in rows:
            sums.append((both_signs + discount * running).clip(0))
            running = sums[-1] * goes_on
        loss, gain = xp.amax(xp.stack(sums), (0, 2)).tolist()
        self.low, self.high, self._running = min(self.low, -loss), max(self.high, gain), running

    def state_dict(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "running": _SIGNS * to_host([self._running])[0]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.low, self.high, self._running = state["low"], state["high"], _SIGNS * state["running"]
