"""Masks that depend on the parts chosen before."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class Conditions(nn.Module):
    """Part i's mask is a table with an axis for each part in `given[i]`, and then one for its own values.

    The tables lie flat and side by side. Picking a row of each leaves an ordinary mask.
    """

    strides: Tensor
    part_of: Tensor
    columns: Tensor

    def __init__(self, sizes: Sequence[int], given: Sequence[Sequence[int]]) -> None:
        super().__init__()
        strides, columns, start = np.zeros((len(sizes), len(sizes)), np.int64), [], 0
        for part, parents in enumerate(given):
            shape = [sizes[axis] for axis in (*parents, part)]
            strides[list(parents), part] = [math.prod(shape[i + 1 :]) for i in range(len(parents))]
            columns.append(start + np.arange(sizes[part]))
            start += math.prod(shape)
        part_of = np.repeat(np.arange(len(sizes)), sizes)
        for name, table in (("strides", strides), ("part_of", part_of), ("columns", np.concatenate(columns))):
            self.register_buffer(name, torch.tensor(table), persistent=False)
        depths = [1] * len(sizes)
        for _ in sizes:
            depths = [1 + max((depths[parent] for parent in parents), default=0) for parents in given]
        self.depth = max(depths)
        """The longest chain of parts that each depend on the one before."""

    def forward(self, tables: Tensor, chosen: Tensor) -> Tensor:
        """The mask [N, values] that holds after `chosen` [N, parts], which counts from 0."""
        rows = (chosen[:, :, None] * self.strides).sum(1)
        return tables.gather(1, rows.index_select(1, self.part_of) + self.columns)
