"""Running statistics of rewards and returns, used to normalise rewards and to place categorical atoms."""

from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from rlkit import distributed
from rlkit.algos.returns import discounted_sums
from rlkit.buffers import Array, Batch
from rlkit.buffers.arrays import Values, as_float32, namespace, placed_like, to_host, widened

_SIGNS = np.array([[-1.0], [1.0]])


class _SizeState(TypedDict):
    total: float
    count: int


class _ScaleState(TypedDict):
    sum_of_squares: float
    count: int
    running: Array


class _RangeState(TypedDict):
    low: float
    high: float
    running: Array


class RewardSize:
    """The mean absolute value of the non-zero rewards, by which off-policy algorithms normalise.

    It changes less than the scale of the returns as the policy improves, so learned values stay nearly right.
    """

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    @property
    def mean(self) -> float:
        return self._total / self._count if self._count else 1.0

    def add(self, reward: Values, valid: Values) -> None:
        sizes = abs(widened(reward)) * valid
        total, count = to_host([sizes.sum(), (sizes > 0).sum()])
        self._total, self._count = self._total + float(total), self._count + int(count)

    def state_dict(self) -> _SizeState:
        return {"total": self._total, "count": self._count}

    def load_state_dict(self, state: _SizeState) -> None:
        self._total, self._count = state["total"], state["count"]


class RewardScale:
    """Divides rewards by the root mean square of the discounted return, so that values stay near 1.

    The standard deviation would be 0 where all returns are equal, and would require clipping,
    which changes the best policy.
    """

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.sum_of_squares: Any = 0.0
        self.count = 0
        self.running: Array = np.zeros(0)
        """The discounted return so far in each env's episode."""

    @property
    def scale(self) -> float | Tensor:
        """What rewards are divided by. It is a tensor after a batch of tensors."""
        total = self.sum_of_squares
        scale: float | Tensor = (total / max(1, self.count)) ** 0.5 + (total == 0)
        return scale

    def state_dict(self) -> _ScaleState:
        total, running = to_host([self.sum_of_squares, self.running])
        return {"sum_of_squares": float(total), "count": self.count, "running": running}

    def load_state_dict(self, state: _ScaleState) -> None:
        self.sum_of_squares, self.count = state["sum_of_squares"], state["count"]
        self.running = state["running"]

    def __call__(self, batch: Batch) -> Any:
        """Adds the batch to the statistics, and returns its scaled rewards."""
        local_batch = batch
        if distributed.world_size() > 1:  # use the envs of all ranks, so that all keep the same state
            rewards_only = replace(batch, observation=None, mask=None, action=None, episodes=[])
            batch = Batch.joined(distributed.all_gather(rewards_only))
        reward, valid = batch.reward, batch.valid
        if len(self.running) != reward.shape[1]:
            self.running = np.zeros(reward.shape[1])
        if self.running.device != reward.device:
            total, running = to_host([self.sum_of_squares, self.running])
            self.sum_of_squares, self.running = float(total), placed_like(running, reward)
        ended, discount = batch.terminated | batch.truncated, batch.discount(self.gamma)
        sums, self.running = discounted_sums(reward, ended, valid, discount, self.running)
        self.sum_of_squares = self.sum_of_squares + (sums * sums * valid).sum()
        self.count += batch.steps
        return as_float32(widened(local_batch.reward) / self.scale)


class ReturnRange:
    """The minimum and maximum discounted sum over any stretch of consecutive rewards so far.

    Like a bootstrapped value, a stretch ends at a termination and continues through a truncation.
    """

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._running: Array = np.zeros((2, 0))
        """[2, B]: the negated minimum and the maximum sum over each env's unfinished stretches."""

    def add(self, batch: Batch, reward: Array, gamma: float) -> None:
        xp, running = namespace(reward), self._running
        if running.shape[1] != reward.shape[1]:
            running = np.zeros((2, reward.shape[1]))
        if namespace(running) is not xp or running.device != reward.device:
            running = placed_like(to_host([running])[0], reward)
        rewards = widened(xp.where(batch.valid, reward, 0))
        discounts, sums = xp.where(batch.valid, batch.discount(gamma), 1.0), []
        rows = zip(xp.stack([-rewards, rewards], 1), discounts, ~batch.terminated, strict=True)
        for both_signs, discount, continues in rows:
            sums.append((both_signs + discount * running).clip(0))
            running = sums[-1] * continues
        loss, gain = xp.amax(xp.stack(sums), (0, 2)).tolist()
        self.low, self.high, self._running = min(self.low, -loss), max(self.high, gain), running

    def state_dict(self) -> _RangeState:
        return {"low": self.low, "high": self.high, "running": _SIGNS * to_host([self._running])[0]}

    def load_state_dict(self, state: _RangeState) -> None:
        self.low, self.high, self._running = state["low"], state["high"], _SIGNS * state["running"]
