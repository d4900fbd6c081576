"""The encoder of small grids, such as a board's planes."""

import math

import torch
from torch import Tensor, nn

from rlkit.models.init import orthogonal

_FILTERS, _SIDE = 32, 3


def grid_layout(shape: tuple[int, ...]) -> tuple[int, int, int, bool] | None:
    """Channels, height, width and whether the channels come last; None for what is no grid."""
    if len(shape) != 3:
        return None
    first, middle, last = shape
    channels_last = middle != last and (first == middle or last < first)
    channels, height, width = (last, first, middle) if channels_last else shape
    return (channels, height, width, channels_last) if min(height, width) >= _SIDE else None


class GridEncoder(nn.Module):
    """How strongly each of some 3 x 3 patterns shows anywhere, beside the cells themselves.

    What is learned of a pattern then holds in every place, and a task that needs none is little harder.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        layout = grid_layout(shape)
        assert layout is not None
        channels, self._height, self._width, self._channels_last = layout
        # A convolution, as a dense layer over patches: in that form its gradient can be captured.
        self.filters = orthogonal(nn.Linear(_SIDE * _SIDE * channels, _FILTERS))
        self.n_features = _FILTERS + math.prod(shape)

    def forward(self, grid: Tensor) -> Tensor:
        cells = nn.functional.pad(grid if self._channels_last else grid.movedim(1, -1), (0, 0, 1, 1, 1, 1))
        rows = torch.cat([cells[:, :, x : x + self._width] for x in range(_SIDE)], 3)
        patches = torch.cat([rows[:, y : y + self._height] for y in range(_SIDE)], 3).flatten(1, 2)
        return torch.cat([self.filters(patches).amax(1).relu(), grid.flatten(1)], 1)
