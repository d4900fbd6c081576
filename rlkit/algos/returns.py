"""Returns and advantages, as pure functions of [T, B] arrays or tensors."""

from typing import Any

from rlkit.system.arrays import Values, namespace, running_sums, to_host, widened
from rlkit.system.moments import Moments


def gae(
    reward: Values,
    value: Values,
    terminated: Values,
    truncated: Values,
    valid: Values,
    gamma: Any,
    lam: float,
    trust: Values | None = None,
) -> Values:
    """Generalised advantage estimates [T, B], from `value` [T + 1, B]. Invalid rows get 0.

    `gamma` is a number, or [T, B] where steps take different times.
    A step bootstraps from the next row unless it is terminated, and a trace stops at either flag.
    With `trust`, each action's importance weight cut off at 1, the traces are those of V-trace
    (Espeholt et al., 2018), and the value's target is `value + trust * advantage`.
    """
    xp = namespace(value)
    next_value = xp.where(terminated, 0, value[1:])
    error = xp.where(valid, reward + gamma * next_value - value[:-1], 0)
    carry = (xp.asarray(valid & ~(terminated | truncated), dtype=error.dtype) * (gamma * lam))[:-1]
    return running_sums(error, carry if trust is None else carry * trust[1:], backwards=True)  # type: ignore[no-any-return]


def discounted_sums(
    reward: Values, ended: Values, valid: Values, gamma: Any, before: Values
) -> tuple[Values, Values]:
    """Each episode's rewards so far, the older ones discounted: [T, B], and [B] to carry on from."""
    xp = namespace(reward)
    sums = widened(xp.where(valid, reward, 0))
    goes_on, decay = ~(ended & valid), xp.where(valid, xp.ones_like(sums) * gamma, 1)
    sums[0] += decay[0] * before
    sums = running_sums(sums, decay[1:] * goes_on[:-1])
    return sums, sums[-1] * goes_on[-1]


def explained_variance(prediction: Values, target: Values) -> float:
    """1 for a perfect prediction, and 0 for one no better than a constant."""
    spread, left = to_host([Moments.of(each).variance for each in (target, target - prediction)])
    return 1 - float(left) / float(spread) if spread else 0.0
