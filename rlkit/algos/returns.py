"""Returns, advantages and Q-learning's targets, as pure functions of arrays or tensors."""

from typing import Any

import torch
from torch import Tensor

from rlkit.buffers.arrays import Moments, Values, namespace, running_sums, to_host, widened

_SLOPE = 1e-3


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


def rescaled(value: Tensor) -> Tensor:
    """Squeezes values about as a square root does (Pohlen et al., 2018), so that rewards need no clipping."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _SLOPE * value


def unrescaled(value: Tensor) -> Tensor:
    # The usual closed form subtracts two numbers near 1, and loses most of float32's digits.
    root = 2 * (value.abs() + 1 + _SLOPE) / ((1 + 4 * _SLOPE * (value.abs() + 1 + _SLOPE)).sqrt() + 1)
    return value.sign() * (root.square() - 1)


def projected(values: Tensor, chances: Tensor, support: Tensor) -> Tensor:
    """The `chances` of `values` [N, atoms], moved onto the even grid `support` (Bellemare et al., 2017)."""
    places = ((values - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    below = places.floor().clamp(max=len(support) - 2)
    share_above, below = chances * (places - below), below.long()
    spread = torch.zeros_like(chances).scatter_add_(1, below, chances - share_above)
    return spread.scatter_add_(1, below + 1, share_above)
