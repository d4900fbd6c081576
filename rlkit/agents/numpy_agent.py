"""The built-in actor-critic perceptron, run in numpy.

On a CPU a small network spends most of its time entering and leaving torch's operations. This twin
does the same sums on the same memory, in a third of the time.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rlkit.buffers import Array
from rlkit.distributions import Distribution
from rlkit.models import ActorCriticModel, Features, Input
from rlkit.models.numpy_mlp import NumpyFeatures, NumpyMlp


class NumpyAgent:
    """It sees changes that are made to the weights in place. After any other, make a new one."""

    def __init__(
        self, inputs: Sequence[Input], features: Features, model: ActorCriticModel, distribution: Distribution
    ) -> None:
        self._model, self._distribution, self._features = model, distribution, NumpyFeatures(inputs, features)
        self._policy = NumpyMlp(model.policy)

    @cached_property
    def _value(self) -> NumpyMlp:
        return NumpyMlp(self._model.value)

    def policy(self, observation: Sequence[Array]) -> Array:
        """The distribution's inputs."""
        return self._policy.forward(*self._features(observation))

    def score(
        self, observation: Sequence[Array], mask: Array | None, action: Any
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
