"""Returns and advantages, as pure functions of [T, B] arrays."""

from typing import Any

import numpy as np

from rlkit.buffers import Array


def gae(
    reward: Array,
    value: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
    gamma: Any,
    lam: float,
    trust: Array | None = None,
) -> Array:
    """Generalised advantage estimates [T, B], from `value` [T + 1, B]. Invalid rows get 0.

    `gamma` is a number, or [T, B] where steps take different times.
    A step bootstraps from the next row unless it is terminated, and a trace stops at either flag.
    With `trust`, each action's importance weight cut off at 1, the traces are those of V-trace
    (Espeholt et al., 2018), and the value's target is `value + trust * advantage`.
    """
    next_value = np.where(terminated, 0, value[1:])
    advantage: Array = np.where(valid, reward + gamma * next_value - value[:-1], 0)
    carry = (valid & ~(terminated | truncated)) * np.asarray(gamma * lam, advantage.dtype)
    if trust is not None:
        carry[:-1] *= trust[1:]
    for row in range(len(advantage) - 2, -1, -1):
        advantage[row] += carry[row] * advantage[row + 1]
    return advantage


def discounted_sums(
    reward: Array, ended: Array, valid: Array, gamma: Any, before: Array
) -> tuple[Array, Array]:
    """Each episode's rewards so far, the older ones discounted: [T, B], and [B] to carry on from."""
    sums = np.where(valid, reward, 0).astype(np.float64)
    goes_on = ~(ended & valid)
    decay = np.where(valid, gamma, 1.0)
    sums[0] += decay[0] * before
    decay[1:] *= goes_on[:-1]
    for row in range(1, len(sums)):
        sums[row] += decay[row] * sums[row - 1]
    return sums, sums[-1] * goes_on[-1]


def explained_variance(prediction: Array, target: Array) -> float:
    """1 for a perfect prediction, and 0 for one no better than a constant."""
    spread = float(target.var(dtype=np.float64))
    return 1 - float((target - prediction).var(dtype=np.float64)) / spread if spread else 0.0
