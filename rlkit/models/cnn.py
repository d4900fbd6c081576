"""The image encoder."""

import torch
from torch import Tensor, nn

from rlkit.models.init import orthogonal
from rlkit.models.inputs import image_layout


class NatureCnn(nn.Module):
    """The network of Mnih et al. (2015), for images in any layout that `image_layout` knows."""

    FEATURES = 512

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        layout = image_layout(shape)
        assert layout is not None
        channels, height, width, self._colours_last = layout
        self._shape = (channels, height, width)
        layers: list[nn.Module] = []
        for filters, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()]
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        dense = orthogonal(nn.Linear(channels * height * width, self.FEATURES))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        if self._colours_last:
            images = images.movedim(-1, -3)
        images = images.reshape(len(images), *self._shape).contiguous(memory_format=torch.channels_last)
        features: Tensor = self.layers(images)
        return features
