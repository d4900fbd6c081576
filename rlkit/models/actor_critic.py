"""The built-in network for policy and value."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.buffers import Array, require_memory
from rlkit.models.inputs import ImageInput, IndexInput, Input
from rlkit.models.layers import Mlp, NatureCnn


class ActorCriticModel(nn.Module):
    """Two separate perceptrons over all the inputs. Each image first goes through a CNN that they share."""

    offsets: Tensor

    def __init__(self, inputs: Sequence[Input], n_outputs: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        self._images = [i for i, leaf in enumerate(inputs) if isinstance(leaf, ImageInput)]
        self._indices = [i for i, leaf in enumerate(inputs) if isinstance(leaf, IndexInput)]
        self._vectors = [i for i in range(len(inputs)) if i not in self._images + self._indices]
        n_dense = sum(inputs[i].size for i in self._vectors) + NatureCnn.FEATURES * len(self._images)
        sizes = [size for leaf in inputs if isinstance(leaf, IndexInput) for size in leaf.sizes]
        _require_memory_for_layers([n_dense + sum(sizes), *hidden, n_outputs])
        # All discrete inputs share one table, each in rows of its own.
        self.register_buffer("offsets", torch.tensor([0, *itertools.accumulate(sizes)][:-1]), persistent=False)
        self.cnns = nn.ModuleList(NatureCnn(inputs[i].shape) for i in self._images)
        # Small output weights start the policy near uniform.
        self.policy = Mlp(n_dense, len(sizes), sum(sizes), [*hidden, n_outputs], activation, gain=0.01)
        self.value = Mlp(n_dense, len(sizes), sum(sizes), [*hidden, 1], activation, gain=1.0)

    def forward(self, leaves: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The distribution's inputs [N, n_outputs] and the value [N, 1], from each `Input`'s output."""
        features = [cnn(leaves[i]) for cnn, i in zip(self.cnns, self._images, strict=True)]
        dense = _side_by_side([leaves[i] for i in self._vectors] + features, torch.cat)
        indices = _side_by_side([leaves[i] for i in self._indices], torch.cat)
        if len(self.offsets) > 1:
            indices = indices + self.offsets
        return self.policy(dense, indices), self.value(dense, indices)

    def policy_in_numpy(self) -> Callable[[Sequence[Array]], Array] | None:
        """The first output of `forward`, for arrays. None where torch is needed or is the faster."""
        if self._images or not self.offsets.is_cpu:
            return None
        policy, offsets = self.policy.in_numpy(), self.offsets.numpy()
        vector_leaves, index_leaves = self._vectors, self._indices

        def forward(leaves: Sequence[Array]) -> Array:
            dense = _side_by_side([leaves[i] for i in vector_leaves], np.concatenate)
            indices = _side_by_side([leaves[i] for i in index_leaves], np.concatenate)
            return policy(dense, indices + offsets if len(offsets) > 1 else indices)

        return forward


def _side_by_side(parts: list[Any], concatenate: Any) -> Any:
    if not parts:
        return None
    flat = [part if part.ndim == 2 else part.reshape(len(part), -1) for part in parts]
    return flat[0] if len(flat) == 1 else concatenate(flat, 1)


def _require_memory_for_layers(widths: list[int]) -> None:
    # Two networks, each with float32 weights, their gradients and Adam's two moments.
    needs = {
        f"layer {i + 1}, from {a:,} inputs to {b:,}": 2 * 4 * 4 * a * b
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    }
    require_memory("the model", needs, lambda share: f"Use smaller layers: {share:.2%} of these weights would fit.")
