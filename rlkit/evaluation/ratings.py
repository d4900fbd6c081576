"""Statistics of wins, draws and losses."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rlkit.buffers import Array

_Z = 1.959964
_ELO_PER_LOGIT = 400 / math.log(10)
_RESAMPLES, _NEWTON_STEPS = 500, 50


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """The 95% interval of a rate (Wilson, 1927). It stays sound at rates of 0 and 1."""
    spread = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = ((count + _Z**2 / 2 + sign * spread) / (total + _Z**2) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


def elo(points: Array) -> Array:
    """Fits ratings [n] with a mean of 0 to `points` [n, n], which player i has scored against player j.

    This is the model of Bradley and Terry (1952). Each pair gets one more draw, so that a player who never
    loses has a finite rating.
    """
    points = points + 0.5 * (1 - np.eye(len(points)))
    games, logits = points + points.T, np.zeros(len(points))
    for _ in range(_NEWTON_STEPS):
        expected = 1 / (1 + np.exp(logits - logits[:, None]))
        weights = games * expected * expected.T
        # Adding 1 to the matrix keeps the mean, which the results leave open, at 0.
        step = np.linalg.solve(np.diag(weights.sum(1)) - weights + 1, (points - games * expected).sum(1))
        logits += step.clip(-1, 1)
        if abs(step).max() < 1e-9:
            break
    return _ELO_PER_LOGIT * (logits - logits.mean())  # type: ignore[no-any-return]


def rate(
    names: Sequence[str], counts: Mapping[tuple[str, str], Sequence[int]]
) -> dict[str, dict[str, object]]:
    """Returns each player's rating and its 95% bootstrap interval, best first.

    `counts` has the first player's wins, draws and losses in each pair.
    """
    first, second = ([names.index(pair[i]) for pair in counts] for i in (0, 1))
    observed = np.array(list(counts.values()))

    def ratings_of(results: Array) -> Array:
        points = np.zeros((len(names), len(names)))
        points[first, second], points[second, first] = results @ [1, 0.5, 0], results @ [0, 0.5, 1]
        return elo(points)

    # The extra draw is resampled too, so that a perfect record does not look certain.
    odds = (observed + np.array([0, 1, 0])) / (observed.sum(1, keepdims=True) + 1)
    resampled = np.random.default_rng(0).multinomial(observed.sum(1), odds, (_RESAMPLES, len(observed)))
    ratings, (lows, highs) = (
        ratings_of(observed),
        np.quantile([*map(ratings_of, resampled)], (0.025, 0.975), 0),
    )
    return {
        names[i]: {"rating": float(ratings[i]), "interval": (float(lows[i]), float(highs[i]))}
        for i in np.argsort(-ratings, kind="stable")
    }
