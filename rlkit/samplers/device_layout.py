"""From a tensor env's steps to the rows of a batch, with no wait for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.buffers.arrays import Values, namespace, running_sums, widened


class Placement(NamedTuple):
    """Which step each row of a batch shows. Both are [T + 1, B]."""

    step: Tensor
    """For a final observation's row, the step that was truncated. Rows beyond the last step repeat it."""
    is_final: Tensor

    def placed(self, by_step: Tensor) -> Tensor:
        """[T or T + 1, B, ...] by step, as the same by row."""
        envs = torch.arange(by_step.shape[1], device=by_step.device)
        return by_step[self.step[: len(by_step)].clamp(0, len(by_step) - 1), envs]


def placement(truncated: Tensor, starts_final: Tensor, horizon: int) -> Placement:
    """Gives each truncation among n steps [n, B] the row after it, which moves the later steps down.

    `starts_final` [B] says where row 0 is taken by the last batch's final observation.
    """
    rows = torch.arange(horizon + 1, device=truncated.device)[:, None]
    is_final = torch.zeros((horizon + 1, truncated.shape[1]), dtype=torch.bool, device=truncated.device)
    is_final.scatter_(0, rows[: len(truncated)] + starts_final + truncated.cumsum(0), truncated)
    is_final[0] |= starts_final
    return Placement((rows - is_final.cumsum(0)).clamp(max=len(truncated)), is_final)


def episode_sums(reward: Values, valid: Values, ended: Values, so_far: Values) -> Values:
    """Each episode's return and length up to each row, [T, 2, B]. It moves `so_far` [2, B] on past them."""
    xp = namespace(reward)
    sums = xp.stack([widened(xp.where(valid, reward, 0)), widened(valid)], 1)
    sums[0] += so_far
    goes_on = ~ended[:, None]
    so_far[...] = running_sums(sums, goes_on[:-1])[-1] * goes_on[-1]
    return sums  # type: ignore[no-any-return]


def has_legal(mask: Any, spans: Sequence[tuple[int, int]]) -> list[Any]:
    """For each part of masks [..., M]: whether any of its actions is legal."""
    return [mask[..., start:end].any(-1) for start, end in spans]


def fill_final_masks(mask: Tensor, is_final: Tensor, spans: Sequence[tuple[int, int]]) -> None:
    """A final observation's empty mask becomes the one before it, as a value may be bootstrapped there."""
    for (start, end), is_fine in zip(spans, has_legal(mask[1:], spans), strict=True):
        part = mask[..., start:end]
        part[1:] = torch.where((is_final[1:] & ~is_fine)[..., None], part[:-1], part[1:])


def spread(flags: Tensor, like: Tensor) -> Tensor:
    """With further dimensions of 1, so that it broadcasts over `like`."""
    return flags.reshape(*flags.shape, *[1] * (like.ndim - flags.ndim))
