"""The built-in actor-critic perceptron, run in numpy.

On a CPU a small network spends most of its time entering and leaving torch's operations. This twin
does the same sums on the same memory, in a third of the time.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rlkit.buffers import Array
from rlkit.distributions import Distribution
from rlkit.models import ActorCriticModel, Input
from rlkit.models.actor_critic import side_by_side
from rlkit.models.numpy_mlp import NumpyMlp


class NumpyAgent:
    """It sees changes that are made to the weights in place. After any other, make a new one."""

    def __init__(self, inputs: Sequence[Input], model: ActorCriticModel, distribution: Distribution) -> None:
        self._model, self._distribution = model, distribution
        prepare = [leaf.in_numpy() for leaf in inputs]
        self._vectors = [(i, prepare[i]) for i in model.vector_leaves]
        self._indices = [(i, prepare[i]) for i in model.index_leaves]
        self._offsets = model.offsets.numpy()
        self._policy = NumpyMlp(model.policy)

    @cached_property
    def _value(self) -> NumpyMlp:
        return NumpyMlp(self._model.value)

    def policy(self, observation: Sequence[Array]) -> Array:
        """The distribution's inputs."""
        return self._policy.forward(*self._features(observation))

    def score(
        self, observation: Sequence[Array], mask: Array | None, action: Array
    ) -> tuple[Array, Array, Array]:
        """As `ActorCriticAgent.score`."""
        features = self._features(observation)
        outputs = self._policy.forward(*features)
        log_prob, entropy, self._to_outputs = self._distribution.score_in_numpy(outputs, mask, action)
        return log_prob, entropy, self._value.forward(*features)[:, 0]

    def backward(self, at_log_prob: Array, at_entropy: float, at_value: Array) -> None:
        """From a loss's gradient at the last `score`'s results, fill the parameters' zeroed gradients."""
        self._policy.backward(self._to_outputs(at_log_prob, at_entropy))
        self._value.backward(at_value[:, None])

    def _features(self, observation: Sequence[Array]) -> tuple[Any, Any]:
        dense = indices = None
        if self._vectors:
            dense = side_by_side([prepare(observation[i]) for i, prepare in self._vectors], np.concatenate)
        if self._indices:
            indices = side_by_side([prepare(observation[i]) for i, prepare in self._indices], np.concatenate)
            indices += self._offsets
        return dense, indices
