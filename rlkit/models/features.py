"""The feature extractor that comes before the heads in every built-in network."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlkit.models.encoders import CNNS, Cnn, GridEncoder
from rlkit.models.inputs import IndexInput, Input, SetInput
from rlkit.models.layers import Mlp
from rlkit.models.recurrent import Memory, Past
from rlkit.models.sets import Candidates, SetEncoder, SetLayers


class Encoded(NamedTuple):
    dense: Tensor | None
    indices: Tensor | None
    """`dense` and `indices` are the two inputs of an `Mlp`."""
    candidates: Candidates | None = None
    hidden: Tensor | None = None
    """The recurrent state after these inputs."""


class Features(nn.Module):
    """Encodes and concatenates all inputs: vectors, CNN features, pooled sets and the RNN's output.

    The heads see the current inputs as well as the RNN's output, so an RNN does not hinder a task that needs
    no memory. `picked` is the index of the input whose items are the candidates of an action.
    """

    offsets: Tensor

    def __init__(
        self,
        inputs: Sequence[Input],
        cnn: str,
        grid_cnn: bool,
        memory: Callable[[int, list[int]], Memory] | None = None,
        set_layers: SetLayers = SetLayers(),  # noqa: B008
        picked: int | None = None,
    ) -> None:
        super().__init__()
        self._images = [i for i, leaf in enumerate(inputs) if leaf.is_image]
        self.index_leaves = [i for i, leaf in enumerate(inputs) if isinstance(leaf, IndexInput)]
        padded = {i: leaf for i, leaf in enumerate(inputs) if isinstance(leaf, SetInput)}
        self._padded, self._picked = list(padded), picked
        # A graph's edges are the leaf after its nodes.
        self._graphs = [i - 1 for i, leaf in padded.items() if leaf.holds_edges]
        self._sets = [i for i, leaf in padded.items() if not leaf.holds_edges and i != picked]
        self._grids = [i for i, leaf in enumerate(inputs) if grid_cnn and leaf.is_grid]
        non_vectors = [*self._images, *self._grids, *self.index_leaves, *padded, picked]
        self.vector_leaves = [i for i, leaf in enumerate(inputs) if leaf.size and i not in non_vectors]
        self.categories = [size for leaf in inputs if isinstance(leaf, IndexInput) for size in leaf.sizes]
        # All discrete inputs share one embedding table, in which each has its own range of rows.
        offsets = [0, *itertools.accumulate(self.categories)][:-1]
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        self.cnns = nn.ModuleList(Cnn(inputs[i].shape, cnn) for i in self._images)
        self.n_dense = sum(inputs[i].size for i in self.vector_leaves) + CNNS[cnn][1] * len(self._images)
        grids = [GridEncoder(inputs[i].shape) for i in self._grids]
        self.grids = nn.ModuleList(grids)
        self.n_dense += sum(grid.n_features for grid in grids)

        def encoder_of(i: int) -> SetEncoder:
            n_edge_features = len(padded[i + 1].mean) if i in self._graphs else None
            return SetEncoder(inputs[i].shape[1] - (i in padded), set_layers, n_edge_features)

        self.candidates = None if picked is None else encoder_of(picked)
        sets = [encoder_of(i) for i in self._sets]
        self.sets = nn.ModuleList(sets)
        self.n_dense += sum(each.n_pooled for each in (self.candidates, *sets) if each)
        self.memory = memory(self.n_dense, self.categories) if memory else None
        self.n_dense += self.memory.width if self.memory else 0

    def forward(self, leaves: Sequence[Tensor], legal: Tensor | None, past: Past | None) -> Encoded:
        """`leaves` holds the output of each `Input`, and `legal` is the mask of legal candidates."""
        parts = [leaves[i] for i in self.vector_leaves]
        parts += [cnn(leaves[i]) for cnn, i in zip(self.cnns, self._images, strict=True)]
        parts += [grid(leaves[i]) for grid, i in zip(self.grids, self._grids, strict=True)]
        candidates = hidden = None
        if self.candidates and self._picked is not None:
            items, present, edges = self._set_at(self._picked, leaves)
            embedded, pooled = self.candidates(items, legal if present is None else present, edges)
            parts, candidates = [*parts, pooled], Candidates(embedded, present)
        parts += [each(*self._set_at(i, leaves))[1] for each, i in zip(self.sets, self._sets, strict=True)]
        dense = side_by_side(parts)
        indices = side_by_side([leaves[i] for i in self.index_leaves])
        if indices is not None:
            indices = indices + self.offsets
        if self.memory:
            rnn_output, hidden = self.memory(dense, indices, past)
            dense = rnn_output if dense is None else torch.cat([dense, rnn_output], 1)
        return Encoded(dense, indices, candidates, hidden)

    def _set_at(self, i: int, leaves: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the features of leaf i's items, which rows of a padded set hold one, and any edges."""
        if i not in self._padded:
            return leaves[i], None, None
        return leaves[i][..., 1:], leaves[i][..., 0] != 0, leaves[i + 1] if i in self._graphs else None

    def head(self, widths: Sequence[int], activation: str, gain: float | None, n_extra: int = 0) -> Mlp:
        """Returns a new MLP that takes these features and `n_extra` more floats."""
        return Mlp(self.n_dense + n_extra, self.categories, widths, activation, gain)


def side_by_side(parts: list[Tensor]) -> Any:
    """Flattens tensors [N, ...] and concatenates them into [N, total]. Returns None for an empty list."""
    if not parts:
        return None
    flat = [part if part.ndim == 2 else part.reshape(-1, math.prod(part.shape[1:])) for part in parts]
    return flat[0] if len(flat) == 1 else torch.cat(flat, 1)
