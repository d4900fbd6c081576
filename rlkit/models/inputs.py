"""One module for each leaf of an observation, from its stored form to what a network takes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from torch import Tensor, nn

from rlkit.system.arrays import namespace, to_host, widened
from rlkit.system.moments import Moments

# The least height and width that the Nature CNN can take.
_LEAST_IMAGE_SIDE = 36


class Input(nn.Module):
    """Values as float32, unchanged."""

    def __init__(self, shape: tuple[int, ...], is_image: bool = False) -> None:
        super().__init__()
        self.shape, self.is_image = shape, is_image
        self.size = math.prod(shape)

    def forward(self, raw: Tensor) -> Tensor:
        return raw.float()


class IndexInput(Input):
    """Discrete values as int64, counted from 0."""

    start: Tensor

    def __init__(self, sizes: Any, start: Any) -> None:
        super().__init__(np.shape(sizes))
        self.sizes: list[int] = np.ravel(sizes).tolist()
        self.register_buffer("start", torch.tensor(np.array(start, np.int64)), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        return raw.long() - self.start


class ImageInput(Input):
    """Pixels divided by their largest bound. They are stored, and travel, in their own dtype."""

    scale: Tensor

    def __init__(self, shape: tuple[int, ...], bound: float, channels_last: bool) -> None:
        super().__init__(shape, is_image=True)
        self.interleave = channels_last and image_layout(shape) == (*shape, False)
        self.register_buffer("scale", torch.tensor(1 / bound))

    def forward(self, raw: Tensor) -> Tensor:
        if self.interleave and raw.is_cpu:
            # Only the order in memory changes. Done to the bytes, it takes a fifth of the time.
            raw = torch.stack(raw.unbind(1), -1).permute(0, 3, 1, 2)
        return raw.to(torch.float32, copy=True).mul_(self.scale)


class NormalizedInput(Input):
    """Values less their running mean, over their running spread. Unchanged until `observe` is called."""

    CLIP = 10.0
    LEAST_STD = 1e-6

    mean: Tensor
    std: Tensor
    count: Tensor
    limit: Tensor

    def __init__(self, shape: tuple[int, ...], is_image: bool = False) -> None:
        super().__init__(shape, is_image)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("limit", torch.tensor(math.inf))

    def forward(self, raw: Tensor) -> Tensor:
        return ((raw.float() - self.mean) / self.std).clamp(-self.limit, self.limit)

    def observe(self, seen: Iterable[Moments]) -> None:
        """Merge these into the statistics."""
        seen = list(seen)
        own: Any = self.count, self.mean, self.std, self.limit
        on_host = not (seen and isinstance(seen[0].mean, Tensor))
        # On the CPU these are views, on which numpy is quicker.
        count, mean, std, limit = arrays = to_host(own) if on_host else own
        total = Moments.joined([Moments(count, widened(mean), widened(std) ** 2), *seen])
        mean[...], std[...] = total.mean, (total.variance**0.5).clip(self.LEAST_STD)
        count[...], limit[...] = total.n, namespace(limit).full_like(limit, self.CLIP)
        if on_host and not self.mean.is_cpu:
            for buffer, array in zip(own, arrays, strict=True):
                buffer.copy_(torch.from_numpy(array), non_blocking=buffer.is_cuda)


class CandidateInput(NormalizedInput):
    """A list of candidates [n, F]. All share their statistics, so that their order does not matter."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape[1:])
        self.shape, self.size = shape, math.prod(shape)


def input_for(space: Space[Any], channels_last: bool = False) -> Input:
    """`channels_last` is for the built-in CNN. A user's module may count on contiguous memory."""
    if isinstance(space, Discrete):
        return IndexInput(space.n, space.start)
    if isinstance(space, MultiDiscrete):
        return IndexInput(space.nvec, space.start)
    if not isinstance(space, Box) or space.dtype == bool:
        return Input(space.shape or ())
    # A large table of floats is more likely a list of features than a picture.
    is_picture = len(space.shape) > 2 or space.dtype == np.uint8
    layout = image_layout(space.shape) if is_picture else None
    bound = max(abs(float(space.low.min())), abs(float(space.high.max()))) if layout else 0
    return (
        ImageInput(space.shape, bound, channels_last)
        if 0 < bound < 2**16
        else NormalizedInput(space.shape, bool(layout))
    )


def image_layout(shape: tuple[int, ...]) -> tuple[int, int, int, bool] | None:
    """Channels, height, width and whether colours come last; None for what is no image.

    Leading dimensions, such as a stack of frames, count as channels.
    """
    if not 2 <= len(shape) <= 4:
        return None
    colours_last = False
    if len(shape) > 2:
        # Two equal sizes side by side are the sides. Failing that, the colours are the shorter end.
        first, middle, last = shape[-3:]
        colours_last = middle != last and (first == middle >= _LEAST_IMAGE_SIDE or last < first)
    height, width = shape[-3:-1] if colours_last else shape[-2:]
    if min(height, width) < _LEAST_IMAGE_SIDE:
        return None
    return math.prod(shape) // (height * width), height, width, colours_last
