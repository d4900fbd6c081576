"""The built-in network for policy and value."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.buffers import require_memory
from rlkit.models.cnn import NatureCnn
from rlkit.models.inputs import IndexInput, Input
from rlkit.models.mlp import Mlp


class ActorCriticModel(nn.Module):
    """Two separate perceptrons over all the inputs. Each image first goes through a CNN that they share."""

    offsets: Tensor

    def __init__(
        self, inputs: Sequence[Input], n_outputs: int, hidden: Sequence[int], activation: str
    ) -> None:
        super().__init__()
        self._images = [i for i, leaf in enumerate(inputs) if leaf.is_image]
        self.index_leaves = [i for i, leaf in enumerate(inputs) if isinstance(leaf, IndexInput)]
        self.vector_leaves = [
            i for i, leaf in enumerate(inputs) if leaf.size and i not in self._images + self.index_leaves
        ]
        n_dense = sum(inputs[i].size for i in self.vector_leaves) + NatureCnn.FEATURES * len(self._images)
        sizes = [size for leaf in inputs if isinstance(leaf, IndexInput) for size in leaf.sizes]
        _require_memory_for_layers([n_dense + sum(sizes), *hidden, n_outputs])
        # All discrete inputs share one table, each in rows of its own.
        self.register_buffer(
            "offsets", torch.tensor([0, *itertools.accumulate(sizes)][:-1]), persistent=False
        )
        self.cnns = nn.ModuleList(NatureCnn(inputs[i].shape) for i in self._images)
        # Small output weights start the policy near uniform.
        self.policy = Mlp(n_dense, sizes, [*hidden, n_outputs], activation, gain=0.01)
        self.value = Mlp(n_dense, sizes, [*hidden, 1], activation, gain=1.0)

    def forward(self, leaves: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The distribution's inputs [N, n_outputs] and the value [N, 1], from each `Input`'s output."""
        features = [cnn(leaves[i]) for cnn, i in zip(self.cnns, self._images, strict=True)]
        dense = side_by_side([leaves[i] for i in self.vector_leaves] + features, torch.cat)
        indices = side_by_side([leaves[i] for i in self.index_leaves], torch.cat)
        if indices is not None:
            indices = indices + self.offsets
        return self.policy(dense, indices), self.value(dense, indices)


def side_by_side(parts: list[Any], concatenate: Any) -> Any:
    """Arrays or tensors [N, ...] as one of [N, all their values], or None if there are none."""
    if not parts:
        return None
    flat = [part if part.ndim == 2 else part.reshape(-1, math.prod(part.shape[1:])) for part in parts]
    return flat[0] if len(flat) == 1 else concatenate(flat, 1)


def _require_memory_for_layers(widths: list[int]) -> None:
    # Two networks, each with float32 weights, their gradients and Adam's two moments.
    needs = {
        f"layer {i + 1}, from {a:,} inputs to {b:,}": 2 * 4 * 4 * a * b
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    }
    require_memory(
        "the model", needs, lambda share: f"Use smaller layers: {share:.2%} of these weights would fit."
    )
