"""Finding how much of a Box's declared range is of use."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from rlkit import distributed
from rlkit.adapters import spaces
from rlkit.agents import NetworkAgent
from rlkit.buffers import Array, Batch, leaves
from rlkit.buffers.arrays import Moments, to_host
from rlkit.distributions.box import Bounds

# Bounds count as loose while the size of the actions alone explains this share of the reward's variance.
_LOOSE = 0.65
_NARROWING, _MIN_REACH = 3.0, 1e-6
# Rewards that differ by less than this share are equal, but for float32's rounding.
_ROUNDING = 1e-5
# A range widens by this factor at each look that finds too many of the actions at its edge.
_WIDENING, _EDGE = 1.05, 0.95
_STEPS_PER_LOOK, _STEPS_PER_DIMENSION = 256, 32


class _Look(NamedTuple):
    sizes: Array
    """[N, size], of the actions."""
    reward: Array


class ActionRange:
    """Narrows an untrained agent's `Bounds` towards 0 while its random actions drown all else in the reward.

    If nothing else shows at any size, as with a sparse reward and a cost of acting, the whole range comes
    back. A narrowed range widens again whenever the policy crowds its edge.
    """

    def __init__(self, agent: NetworkAgent, bounds: Bounds) -> None:
        self._bounds = bounds
        self._is_box = [isinstance(leaf, Box) for leaf in spaces.leaf_spaces(agent.spec.action_space)]
        self._least_reach = _least_reach(spaces.boxes(agent.spec.bounded_action_space))
        self._batches_since = math.inf
        """Since it narrowed. Batches with as much lag were taken before that."""
        self.is_searching = False
        self.reach = np.ones(bounds.size)
        """Each dimension's share of its declared range."""
        self._seen = np.zeros((0, bounds.size + 1))
        """Since the last look, each step's sizes and then its reward."""

    def start_from(self, agent: NetworkAgent) -> None:
        """Before the first update. Trained weights keep the range that they have."""
        self.is_searching, self.reach = agent.is_untrained, self._bounds.reach()

    def rejects(self, batch: Batch) -> bool:
        """Before learning from a batch: whether the steps so far were taken in a range that is now gone."""
        self._batches_since += 1
        if self._batches_since < math.inf and self._batches_since <= max(distributed.all_gather(batch.lag)):
            return True
        if not (self.is_searching and (look := self._look(batch))):
            return False
        narrower = self.reach / _NARROWING
        blame = share_explained(look.sizes, -look.reward) * (narrower >= self._least_reach)
        is_loose, is_flat = blame.sum() >= _LOOSE, look.reward.std() <= _ROUNDING * abs(look.reward.mean())
        if (is_loose and narrower.min() < _MIN_REACH) or (is_flat and self.reach.min() < 1):
            self.is_searching, reach = False, np.ones_like(narrower)
        elif is_loose:
            reach = np.where(blame > blame.max() / _NARROWING**2, narrower, self.reach)
        else:
            self.is_searching = False
            return False
        self._batches_since = 0
        self._set_reach(reach)
        return True

    def follow_policy(self, batch: Batch) -> None:
        """After learning from a batch of the policy's own actions."""
        if not self.is_searching and self.reach.min() < 1 and (look := self._look(batch)):
            # A plain Gaussian can leave the range, and a third of its first actions do.
            is_crowded = (look.sizes > _EDGE * self.reach).mean(0) > (0.05 if self._bounds.confines else 0.5)
            self._set_reach((self.reach * np.where(is_crowded, _WIDENING, 1)).clip(max=1))

    def figures(self) -> dict[str, float]:
        return {"action_range": float(self.reach.mean())}

    def state_dict(self) -> dict[str, Any]:
        return {"is_searching": self.is_searching, "reach": self.reach, "seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_searching, self.reach, self._seen = state["is_searching"], state["reach"], state["seen"]

    def _look(self, batch: Batch) -> _Look | None:
        """The steps since the last look, once there are enough."""
        boxes = [leaf for leaf, is_box in zip(leaves(batch.action), self._is_box, strict=True) if is_box]
        valid, *columns = to_host([batch.valid, *boxes, batch.reward])
        steps = np.hstack([each.reshape(valid.size, -1)[valid.ravel()] for each in columns], dtype=float)
        steps[:, :-1] = self._bounds.sizes(steps[:, :-1])
        self._seen = seen = np.concatenate([self._seen, *distributed.all_gather(steps)])
        if len(seen) < max(_STEPS_PER_LOOK, _STEPS_PER_DIMENSION * self._bounds.size):
            return None
        self._seen = seen[:0]
        return _Look(seen[:, :-1], seen[:, -1])

    def _set_reach(self, reach: Array) -> None:
        self.reach = reach
        self._bounds.narrow_to(reach)


def _least_reach(boxes: list[Box]) -> Array:
    """Whole numbers keep a range of 2, or they would nearly all round to 0."""
    spans = [
        np.maximum(box.high.astype(float) - box.low, 1) if box.dtype.kind in "iu" else np.inf for box in boxes
    ]
    return np.concatenate(
        [np.broadcast_to(2 / span, box.shape).ravel() for span, box in zip(spans, boxes, strict=True)]
    )


def share_explained(causes: Array, effect: Array) -> Array:
    """Of the variance of `effect` [N], by each of the independent `causes` [N, n] that raises it."""
    own, theirs = Moments.of(effect), Moments.of(causes)
    covariance = (effect - own.mean) @ (causes - theirs.mean) / len(effect)
    spread = own.variance * theirs.variance
    shares: Array = np.divide(covariance.clip(0) ** 2, spread, np.zeros_like(spread), where=spread > 0)
    return shares
