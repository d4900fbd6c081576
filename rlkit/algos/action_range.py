"""Finds the useful part of a Box action space whose declared bounds are too loose."""

import math
from typing import NamedTuple, Self, TypedDict

import numpy as np
from gymnasium.spaces import Box

from rlkit import distributed
from rlkit.adapters import spaces
from rlkit.agents import NetworkAgent
from rlkit.buffers import Array, Batch, Field, leaves
from rlkit.buffers.arrays import Moments, to_host
from rlkit.distributions.box import Bounds

# Bounds count as loose while the actions' magnitudes alone explain this fraction of the reward's variance.
_LOOSE = 0.65
_NARROWING, _MIN_REACH = 3.0, 1e-6
# A range that is fitted to demonstrations reaches this many times as far as they do.
_MARGIN = 1.5
# Rewards that differ by less than this fraction count as equal, allowing for float32 rounding.
_ROUNDING = 1e-5
# The range widens by _WIDENING after each window in which too many actions lie beyond _EDGE of it.
_WIDENING, _EDGE = 1.05, 0.95
_STEPS_PER_WINDOW, _STEPS_PER_DIMENSION = 256, 32


class _Window(NamedTuple):
    sizes: Array
    """[N, action size]: the magnitude of each action in each dimension."""
    reward: Array


class _State(TypedDict):
    is_searching: bool
    reach: Array
    seen: Array


class ActionRange:
    """Narrows an untrained agent's `Bounds` towards 0 while the cost of random actions dominates the reward.

    If no other signal appears at any scale, as with a sparse reward and an action cost, the full range is
    restored. A narrowed range widens again whenever many of the policy's actions lie at its edge.
    """

    def __init__(self, agent: NetworkAgent, bounds: Bounds) -> None:
        self._bounds = bounds
        self._is_box = [isinstance(leaf, Box) for leaf in spaces.leaf_spaces(agent.spec.action_space)]
        self._min_reach = _min_reach(spaces.boxes(agent.spec.bounded_action_space))
        self._batches_since_change = math.inf
        """Batches since the search changed the range. A batch with at least this lag used the old range."""
        self.is_searching = False
        self.reach = np.ones(bounds.size)
        """The fraction of its declared range that each dimension uses."""
        self._pending = np.zeros((0, bounds.size + 1))
        """The steps of the unfinished window: each step's action magnitudes, then its reward."""

    @classmethod
    def of(cls, agent: NetworkAgent) -> Self | None:
        """Returns None for an agent without Box actions."""
        bounds = next((each for each in agent.modules() if isinstance(each, Bounds)), None)
        return None if bounds is None else cls(agent, bounds)

    def start_from(self, agent: NetworkAgent) -> None:
        """Call before the first update. Trained weights keep their range."""
        self.is_searching, self.reach = agent.is_untrained, self._bounds.reach()

    def fit_to(self, action: Field, valid: Array) -> None:
        """Narrows the dimensions whose bounds lie far beyond all of these demonstrated actions."""
        boxes = self._boxes_in(action)
        ends = (np.hstack([end(box[valid], 0).ravel() for box in boxes]) for end in (np.min, np.max))
        sizes = np.maximum(*(self._bounds.sizes(each.astype(float)) for each in ends))
        # A dimension that is never used shows no scale, so it takes that of the others.
        reach = np.maximum(_MARGIN * np.where(sizes > 0, sizes, sizes.max() or 1), self._min_reach)
        self._set_reach(np.where(reach < 1 / _NARROWING, reach.clip(_MIN_REACH), 1))

    def rejects(self, batch: Batch) -> bool:
        """Call before learning. Returns whether the steps so far used a range that has been replaced."""
        self._batches_since_change += 1
        if self._batches_since_change < math.inf and self._batches_since_change <= max(
            distributed.all_gather(batch.lag)
        ):
            return True
        if not (self.is_searching and (window := self._next_window(batch))):
            return False
        narrower = self.reach / _NARROWING
        explained = share_explained(window.sizes, -window.reward) * (narrower >= self._min_reach)
        is_loose, is_flat = (
            explained.sum() >= _LOOSE,
            window.reward.std() <= _ROUNDING * abs(window.reward.mean()),
        )
        if (is_loose and narrower.min() < _MIN_REACH) or (is_flat and self.reach.min() < 1):
            self.is_searching, reach = False, np.ones_like(narrower)
        elif is_loose:
            reach = np.where(explained > explained.max() / _NARROWING**2, narrower, self.reach)
        else:
            self.is_searching = False
            return False
        self._batches_since_change = 0
        self._set_reach(reach)
        return True

    def follow_policy(self, batch: Batch) -> None:
        """Widens the range if needed. Call after learning from a batch of the policy's own actions."""
        if not self.is_searching and self.reach.min() < 1 and (window := self._next_window(batch)):
            # A plain Gaussian can leave the range, and a third of its first actions do.
            is_crowded = (window.sizes > _EDGE * self.reach).mean(0) > (
                0.05 if self._bounds.confines else 0.5
            )
            self._set_reach((self.reach * np.where(is_crowded, _WIDENING, 1)).clip(max=1))

    def figures(self) -> dict[str, float]:
        return {"action_range": float(self.reach.mean())}

    def state_dict(self) -> _State:
        return {"is_searching": self.is_searching, "reach": self.reach, "seen": self._pending}

    def load_state_dict(self, state: _State) -> None:
        self.is_searching, self.reach, self._pending = state["is_searching"], state["reach"], state["seen"]

    def _next_window(self, batch: Batch) -> _Window | None:
        """Collects the batch's valid steps, and returns them as a window once there are enough."""
        boxes = self._boxes_in(batch.action)
        valid, *columns = to_host([batch.valid, *boxes, batch.reward])
        steps = np.hstack([each.reshape(valid.size, -1)[valid.ravel()] for each in columns], dtype=float)
        steps[:, :-1] = self._bounds.sizes(steps[:, :-1])
        self._pending = pending = np.concatenate([self._pending, *distributed.all_gather(steps)])
        if len(pending) < max(_STEPS_PER_WINDOW, _STEPS_PER_DIMENSION * self._bounds.size):
            return None
        self._pending = pending[:0]
        return _Window(pending[:, :-1], pending[:, -1])

    def _boxes_in(self, action: Field) -> list[Array]:
        return [leaf for leaf, is_box in zip(leaves(action), self._is_box, strict=True) if is_box]

    def _set_reach(self, reach: Array) -> None:
        self.reach = reach
        self._bounds.narrow_to(reach)


def _min_reach(boxes: list[Box]) -> Array:
    """Integer actions keep a range of at least 2, because in a smaller one nearly all would round to 0."""
    spans = [
        np.maximum(box.high.astype(float) - box.low, 1) if box.dtype.kind in "iu" else np.inf for box in boxes
    ]
    return np.concatenate(
        [np.broadcast_to(2 / span, box.shape).ravel() for span, box in zip(spans, boxes, strict=True)]
    )


def share_explained(causes: Array, effect: Array) -> Array:
    """Returns the fraction of the variance of `effect` [N] explained by each of `causes` [N, n].

    The causes are taken to be independent. A cause that lowers the effect gets 0.
    """
    effect_moments, cause_moments = Moments.of(effect), Moments.of(causes)
    covariance = (effect - effect_moments.mean) @ (causes - cause_moments.mean) / len(effect)
    variances = effect_moments.variance * cause_moments.variance
    shares: Array = np.divide(
        covariance.clip(0) ** 2, variances, np.zeros_like(variances), where=variances > 0
    )
    return shares
