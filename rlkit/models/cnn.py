"""The image encoder."""

import torch
from torch import Tensor, nn

from rlkit.models.init import orthogonal, require_room_for
from rlkit.models.inputs import image_layout
from rlkit.models.linear import linear

CNNS = {
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
    "small": ([(16, 4, 2), (32, 4, 2), (32, 3, 2)], 256),
}
"""Each layer's filters, kernel and stride, and the features. "nature" is that of Mnih et al. (2015)."""


class Cnn(nn.Module):
    """For images in any layout that `image_layout` knows."""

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
