"""The built-in encoders for images and small grids."""

import math

import torch
from torch import Tensor, nn

from rlkit.models.inputs import PATCH_SIDE, grid_layout, image_layout
from rlkit.models.layers import linear, orthogonal, require_room_for

CNNS = {
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
    "small": ([(16, 4, 2), (32, 4, 2), (32, 3, 2)], 256),
}
"""Each CNN's layers as (filters, kernel, stride), and its output size. "nature" is Mnih et al. (2015)."""
_GRID_FILTERS = 32


class Cnn(nn.Module):
    """A CNN for images in any layout that `image_layout` recognises."""

    def __init__(self, shape: tuple[int, ...], kind: str) -> None:
        super().__init__()
        layout = image_layout(shape)
        assert layout is not None
        channels, height, width, self._colours_last = layout
        self._shape = (channels, height, width)
        layers: list[nn.Module] = []
        convolutions, n_features = CNNS[kind]
        for filters, kernel, stride in convolutions:
            layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(inplace=True)]
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.convolutions = nn.Sequential(*layers)
        require_room_for({f"the dense layer for images of {shape}": channels * height * width * n_features})
        self.dense = orthogonal(nn.Linear(channels * height * width, n_features))

    def forward(self, images: Tensor) -> Tensor:
        if self._colours_last:
            images = images.movedim(-1, -3)
        # The first convolution is up to three times faster on channels-last memory.
        images = images.reshape(-1, *self._shape).contiguous(memory_format=torch.channels_last)
        return linear(self.dense, self.convolutions(images).flatten(1)).relu()


class GridEncoder(nn.Module):
    """Concatenates a 3 x 3 convolution, max-pooled over the whole grid, with the flattened cells.

    A learned pattern then applies at every position, and a task that needs no patterns is barely harder.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        layout = grid_layout(shape)
        assert layout is not None
        channels, self._height, self._width, self._channels_last = layout
        # The convolution is written as a dense layer over patches, so that its gradient can be captured.
        self.filters = orthogonal(nn.Linear(PATCH_SIDE * PATCH_SIDE * channels, _GRID_FILTERS))
        self.n_features = _GRID_FILTERS + math.prod(shape)

    def forward(self, grid: Tensor) -> Tensor:
        cells = nn.functional.pad(grid if self._channels_last else grid.movedim(1, -1), (0, 0, 1, 1, 1, 1))
        rows = torch.cat([cells[:, :, x : x + self._width] for x in range(PATCH_SIDE)], 3)
        patches = torch.cat([rows[:, y : y + self._height] for y in range(PATCH_SIDE)], 3).flatten(1, 2)
        return torch.cat([self.filters(patches).amax(1).relu(), grid.flatten(1)], 1)
