"""Running statistics of rewards and returns: to normalise by, and for a categorical agent's atoms."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlkit import distributed
from rlkit.algos.returns import discounted_sums
from rlkit.buffers import Batch
from rlkit.buffers.arrays import as_float32, namespace, placed_like, to_host, widened

_SIGNS = np.array([[-1.0], [1.0]])


class RewardSize:
    """The mean size of the rewards that are not 0, for algorithms with a replay.

    It moves less than a return's size does as the policy improves, so old values stay nearly right.
    """

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    @property
    def mean(self) -> float:
        return self._total / self._count if self._count else 1.0

    def add(self, reward: Any, valid: Any) -> None:
        sizes = abs(widened(reward)) * valid
        total, count = to_host([sizes.sum(), (sizes > 0).sum()])
        self._total, self._count = self._total + float(total), self._count + int(count)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self._total, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total, self._count = state["total"], state["count"]


class RewardScale:
    """Divides rewards by the root mean square of the discounted return, so that values stay near 1.

    The standard deviation would be 0 where all returns are equal, and would call for clipping,
    which changes the best policy.
    """

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.sum_of_squares: Any = 0.0
        self.count = 0
        self.running: Any = np.zeros(0)
        """The discounted return so far in each column's episode."""

    def state_dict(self) -> dict[str, Any]:
        total, running = to_host([self.sum_of_squares, self.running])
        return {"sum_of_squares": float(total), "count": self.count, "running": running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sum_of_squares, self.count = state["sum_of_squares"], state["count"]
        self.running = state["running"]

    def __call__(self, batch: Batch) -> Any:
        """Take the batch into the statistics, and give its scaled rewards."""
        own = batch
        if distributed.world_size() > 1:  # over every rank's columns, so that all of them have the same state
            small = replace(batch, observation=None, mask=None, action=None, episodes=[])
            batch = Batch.joined(distributed.all_gather(small))
        xp, reward, valid = namespace(batch.reward), batch.reward, batch.valid
        if len(self.running) != reward.shape[1]:
            self.running = np.zeros(reward.shape[1])
        if self.running.device != reward.device:
            total, running = to_host([self.sum_of_squares, self.running])
            self.sum_of_squares, self.running = float(total), placed_like(running, reward)
        ended, discount = batch.terminated | batch.truncated, batch.discount(self.gamma)
        sums, self.running = discounted_sums(reward, ended, valid, discount, self.running)
        self.sum_of_squares = self.sum_of_squares + (sums * sums * valid).sum()
        self.count += batch.steps
        scale = xp.where(self.sum_of_squares > 0, (self.sum_of_squares / max(1, self.count)) ** 0.5, 1)
        return as_float32(widened(own.reward) / scale)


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
