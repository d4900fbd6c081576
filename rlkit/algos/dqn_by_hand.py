"""DQN's gradient in numpy, for the plain perceptron. Autograd's, in `dqn.py`, is what it must equal."""

from typing import Any

import numpy as np

from rlkit.agents import QAgent
from rlkit.buffers import Array
from rlkit.models.numpy_mlp import NumpyFeatures, NumpyMlp
from rlkit.replay import Sample
from rlkit.replay.storage import Seen


class ByHand:
    """It sees changes that are made to the weights in place. After any other, make a new one."""

    def __init__(self, agent: QAgent, target: QAgent) -> None:
        self._ours, self._target = _Twin(agent), _Twin(target)
        self._first_action = int(agent.spec.action_space.start)  # type: ignore[attr-defined]

    def __call__(self, sample: Sample, double: bool, huber_delta: float) -> tuple[Array, Any, Any]:
        """Fills the parameters' zeroed gradients. Gives the errors, the loss and the mean value."""
        rows, action = np.arange(len(sample.action)), sample.action - self._first_action
        ahead, mask = self._target.forward(sample.successor), sample.successor.mask
        choosing = self._ours.forward(sample.successor) if double else ahead
        best = (choosing if mask is None else np.where(mask, choosing, -np.inf)).argmax(1)
        values = self._ours.forward(sample.seen)
        taken = values[rows, action]
        errors = taken - (sample.returns + sample.discount * ahead[rows, best])
        slopes = np.minimum(np.maximum(errors, -huber_delta), huber_delta)  # of the Huber loss
        grad = np.zeros_like(values)
        grad[rows, action] = weighted = slopes * sample.weight / len(rows)
        self._ours.backward(grad)
        return errors, float(weighted @ (errors - slopes / 2)), float(taken.sum()) / len(rows)


class _Twin:
    def __init__(self, agent: QAgent) -> None:
        self._features, self._actions = NumpyFeatures(agent.inputs, agent.features), NumpyMlp(agent.actions)
        self._value = NumpyMlp(agent.value) if agent.value else None

    def forward(self, seen: Seen) -> Array:
        features = self._features(seen.observation)
        values = self._actions.forward(*features)
        if self._value:
            legal = np.ones_like(values) if seen.mask is None else seen.mask.astype(np.float32)
            self._shares = legal / legal.sum(1, keepdims=True)
            values += self._value.forward(*features) - (values * self._shares).sum(1, keepdims=True)
        return values

    def backward(self, grad: Array) -> None:
        if self._value:
            at_value = grad.sum(1, keepdims=True)
            self._value.backward(at_value)
            grad = grad - at_value * self._shares
        self._actions.backward(grad)
