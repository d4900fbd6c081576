"""Input modules. Each converts one leaf of an observation from its stored form to a network's input."""

import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlkit.buffers.arrays import Moments, Values, namespace, placed_like, to_host, widened

# The minimum height and width that the Nature CNN accepts.
_MIN_IMAGE_SIDE = 36
PATCH_SIDE = 3
"""The height and width of the patches that `GridEncoder` convolves."""


class Input(nn.Module):
    """Converts values to float32, and otherwise leaves them unchanged."""

    def __init__(self, shape: tuple[int, ...], is_image: bool = False) -> None:
        super().__init__()
        self.shape, self.is_image = shape, is_image
        self.size = math.prod(shape)

    @property
    def is_grid(self) -> bool:
        return not self.is_image and grid_layout(self.shape) is not None

    def resize(self, shape: tuple[int, ...]) -> None:
        """For the inputs whose statistics do not depend on their first size."""
        self.shape, self.size = shape, math.prod(shape)

    def forward(self, raw: Tensor) -> Tensor:
        return raw.float()


class IndexInput(Input):
    """Converts discrete values to int64 indices that start at 0."""

    is_grid = False
    start: Tensor

    def __init__(self, sizes: ArrayLike, start: ArrayLike) -> None:
        super().__init__(np.shape(sizes))
        self.sizes: list[int] = np.ravel(sizes).tolist()
        self.register_buffer("start", torch.tensor(np.array(start, np.int64)), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        return raw.long() - self.start


class NormalizedInput(Input):
    """Normalises values by their running mean and standard deviation, if `reset` has turned that on.

    Each value has its own mean. Values along `shared_axes`, such as an image's pixels, share one std.
    """

    # A std below this fraction of the mean is float32 rounding. The floor is relative, to suit any units.
    _MIN_RELATIVE_STD, _TINY = 1e-6, 1e-30

    mean: Tensor
    std: Tensor
    count: Tensor
    limit: Tensor
    """The clipping bound. It is infinite if normalising is off, and 0 until the first statistics arrive."""

    def __init__(
        self, shape: tuple[int, ...], is_image: bool = False, shared_axes: tuple[int, ...] = ()
    ) -> None:
        super().__init__(shape, is_image)
        self._shared_axes = shared_axes
        # One bright pixel on a dark background normalises to this square root, and should not be clipped.
        self._clip = max(10.0, math.prod(shape[axis] for axis in shared_axes) ** 0.5)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("limit", torch.tensor(math.inf))

    def forward(self, raw: Tensor) -> Tensor:
        return ((raw.float() - self.mean) / self.std).clamp(-self.limit, self.limit)

    def reset(self, normalizes: bool) -> None:
        """For an untrained network. If `normalizes`, it outputs zeros until the first statistics arrive."""
        self.limit.fill_(0 if normalizes else math.inf)

    @property
    def is_blank(self) -> bool:
        return not self.limit

    @property
    def is_raw(self) -> bool:
        return bool(self.limit.isinf())

    def forget(self) -> None:
        """Makes the next observations replace the statistics instead of being merged into them."""
        self.count.zero_()

    def observe(self, seen: Iterable[Moments]) -> None:
        """Merges the moments in `seen` into the running statistics, unless normalising is off."""
        seen, stats = list(seen), [self.count, self.mean, self.std, self.limit]
        if self.mean.is_cpu and not (seen and isinstance(seen[0].mean, Tensor)):
            stats = to_host(stats)  # numpy views, because numpy is faster on small arrays
        elif seen and not isinstance(seen[0].mean, Tensor):
            # Upload the new moments, because downloading the statistics would wait for the GPU.
            n, *arrays = Moments.joined(seen)
            seen = [Moments(n, *(placed_like(np.asarray(array), self.mean) for array in arrays))]
        count, mean, std, limit = cast(Any, stats)
        total = Moments.joined([Moments(count, widened(mean), widened(std) ** 2), *seen])
        xp = namespace(count)
        is_raw = xp.isinf(limit)
        variance = total.variance.clip(self._min_std(total.mean) ** 2)
        if self._shared_axes:
            variance = variance.mean(self._shared_axes, keepdims=True)
        new_std = (variance**0.5).clip(self._TINY)
        for old, new in ((mean, total.mean), (std, new_std), (limit, self._clip), (count, total.n)):
            old[...] = xp.where(is_raw, old, new)

    def _min_std(self, mean: Values) -> Values:
        return self._MIN_RELATIVE_STD * abs(mean)


class BoundedInput(NormalizedInput):
    """Keeps a large std for a value that stays near a bound but can change sign, such as a cosine.

    Otherwise its first small changes would outweigh all other inputs and drive a greedy policy's exploration.
    """

    inverse_bound: Tensor

    def __init__(self, space: Box) -> None:
        super().__init__(space.shape)
        bound = np.where((space.low < 0) & (space.high > 0), np.maximum(-1.0 * space.low, space.high), np.inf)
        self.register_buffer("inverse_bound", torch.tensor(np.array(1 / bound), dtype=torch.float32))

    def _min_std(self, mean: Values) -> Any:
        inverse = self.inverse_bound if isinstance(mean, Tensor) else self.inverse_bound.numpy()
        return abs(mean) * (abs(mean) * inverse).clip(self._MIN_RELATIVE_STD, 1)


class ImageInput(NormalizedInput):
    """Normalises pixels. Subtracting each pixel's mean removes a static background and leaves what moves.

    If normalising is off, as it always is for a user's module, pixels are only divided by their largest
    bound. They are stored and transferred in their original dtype.
    """

    def __init__(self, space: Box, bound: float, is_built_in: bool) -> None:
        layout = image_layout(space.shape)
        assert layout is not None
        *_, colours_last = layout
        super().__init__(space.shape, True, (-3, -2) if colours_last else (-2, -1))
        self.interleave = is_built_in and layout == (*space.shape, False)
        self.std.fill_(bound)
        self._is_built_in = is_built_in

    def reset(self, normalizes: bool) -> None:
        super().reset(normalizes and self._is_built_in)

    def forward(self, raw: Tensor) -> Tensor:
        mean, std = self.mean, self.std
        if self.interleave and raw.is_cpu:
            # Changes only the memory layout. Doing so before the cast to float32 is five times faster.
            raw, mean, std = (torch.stack(each.unbind(-3), -1).movedim(-1, -3) for each in (raw, mean, std))
        pixels = raw.to(torch.float32, copy=True).sub_(mean).div_(std)
        # On a CPU, one clamp with tensors for both bounds is not vectorised, and takes up to 9 times as long.
        return pixels.clamp_(min=-self.limit).clamp_(max=self.limit)


class CandidateInput(NormalizedInput):
    """A list of candidates [n, F]. They share one set of statistics, so that their order does not matter."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape[1:])
        self.resize(shape)


class SetInput(NormalizedInput):
    """A padded set [cap, n_leading + F], whose items share one set of statistics. Padding stays 0.

    The leading columns pass unchanged. The first is 1 for an item and 0 for padding.
    """

    def __init__(self, shape: tuple[int, ...], n_leading: int) -> None:
        super().__init__((shape[1] - n_leading,))
        self.n_leading = n_leading
        self.resize(shape)

    @property
    def holds_edges(self) -> bool:
        return self.n_leading > 1

    def forward(self, raw: Tensor) -> Tensor:
        leading, features = raw[..., : self.n_leading].float(), raw[..., self.n_leading :]
        rows = torch.cat([leading, super().forward(features)], 2) if len(self.mean) else leading
        return torch.where(leading[..., :1] != 0, rows, 0)

    def features_in(self, raw: Any) -> Any:
        """Returns the features [items, F] of all the items in `raw`, without the padding."""
        return raw[raw[..., 0] != 0][:, self.n_leading :]


def input_for(space: Space[Any], is_built_in: bool = False) -> Input:
    """Returns the input module for a leaf's space.

    A user's module may rely on contiguous memory and on pixels within [-1, 1]. The built-in CNN does not.
    """
    if n_leading := getattr(space, "n_leading", 0):  # one of the adapters' padded spaces
        return SetInput(space.shape or (), n_leading)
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
    if 0 < bound < 2**16:
        return ImageInput(space, bound, is_built_in)
    return NormalizedInput(space.shape, bool(layout))


def image_layout(shape: tuple[int, ...]) -> tuple[int, int, int, bool] | None:
    """Returns (channels, height, width, colours_last), or None if `shape` is not an image's.

    Leading dimensions, such as a stack of frames, count as channels.
    """
    if not 2 <= len(shape) <= 4:
        return None
    colours_last = False
    if len(shape) > 2:
        # Two equal neighbouring sizes are the height and width. Otherwise the smaller end is the colours.
        first, middle, last = shape[-3:]
        colours_last = middle != last and (first == middle >= _MIN_IMAGE_SIDE or last < first)
    height, width = shape[-3:-1] if colours_last else shape[-2:]
    if min(height, width) < _MIN_IMAGE_SIDE:
        return None
    return math.prod(shape) // (height * width), height, width, colours_last


def grid_layout(shape: tuple[int, ...]) -> tuple[int, int, int, bool] | None:
    """Returns (channels, height, width, channels_last), or None if `shape` is not a grid's."""
    if len(shape) != 3:
        return None
    first, middle, last = shape
    channels_last = middle != last and (first == middle or last < first)
    channels, height, width = (last, first, middle) if channels_last else shape
    return (channels, height, width, channels_last) if min(height, width) >= PATCH_SIDE else None
