"""Pure functions for returns, advantages and Q-learning targets."""

import torch
from torch import Tensor

from rlkit.buffers.arrays import Moments, Values, namespace, running_sums, to_host, widened

# The slope of the linear term in `rescaled` (epsilon in the paper).
_SLOPE = 1e-3


def gae(
    reward: Values,
    value: Values,
    terminated: Values,
    truncated: Values,
    valid: Values,
    gamma: float | Values,
    lam: float,
    trust: Values | None = None,
) -> Values:
    """Returns generalised advantage estimates [T, B], given `value` [T + 1, B]. Invalid rows get 0.

    `gamma` is a number, or [T, B] where steps take different times.
    A step bootstraps from the next row unless it is terminated, and a trace stops at either flag.
    With `trust`, each action's importance weight clipped at 1, the traces are those of V-trace
    (Espeholt et al., 2018), and the value target is `value + trust * advantage`.
    """
    xp = namespace(value)
    next_value = xp.where(terminated, 0, value[1:])
    error = xp.where(valid, reward + gamma * next_value - value[:-1], 0)
    carry = (xp.asarray(valid & ~(terminated | truncated), dtype=error.dtype) * (gamma * lam))[:-1]
    return running_sums(error, carry if trust is None else carry * trust[1:], backwards=True)  # type: ignore[no-any-return]


def discounted_sums(
    reward: Values, ended: Values, valid: Values, gamma: float | Values, before: Values
) -> tuple[Values, Values]:
    """Returns each episode's running sum of rewards [T, B], with older rewards discounted.

    Also returns the sums [B] to pass as `before` with the next batch.
    """
    xp = namespace(reward)
    sums = widened(xp.where(valid, reward, 0))
    continues, decay = ~(ended & valid), xp.where(valid, xp.ones_like(sums) * gamma, 1)
    sums[0] += decay[0] * before
    sums = running_sums(sums, decay[1:] * continues[:-1])
    return sums, sums[-1] * continues[-1]


def explained_variance(prediction: Values, target: Values) -> float:
    """Returns 1 for a perfect prediction, and 0 for one that is no better than a constant."""
    variance, residual = to_host([Moments.of(each).variance for each in (target, target - prediction)])
    return 1 - float(residual) / float(variance) if variance else 0.0


def rescaled(value: Tensor) -> Tensor:
    """Compresses values roughly like a square root (Pohlen et al., 2018), so rewards need no clipping."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _SLOPE * value


def unrescaled(value: Tensor) -> Tensor:
    """The inverse of `rescaled`."""
    # The usual closed form subtracts two numbers near 1, and loses most of float32's digits.
    root = 2 * (value.abs() + 1 + _SLOPE) / ((1 + 4 * _SLOPE * (value.abs() + 1 + _SLOPE)).sqrt() + 1)
    return value.sign() * (root.square() - 1)


def projected(values: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Projects `probs` at `values` [N, atoms] onto the evenly spaced `support` (Bellemare et al., 2017)."""
    positions = ((values - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    below = positions.floor().clamp(max=len(support) - 2)
    mass_above, below = probs * (positions - below), below.long()
    projection = torch.zeros_like(probs).scatter_add_(1, below, probs - mass_above)
    return projection.scatter_add_(1, below + 1, mass_above)
