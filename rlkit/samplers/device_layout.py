"""Laying out a tensor env's steps as the rows of a batch, without waiting for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.buffers.arrays import Values, namespace, running_sums, widened


class Placement(NamedTuple):
    """Maps each row of a batch to the env step that fills it. Both fields are [T + 1, B]."""

    step: Tensor
    """For a final observation's row, the step that was truncated. Rows beyond the last step repeat it."""
    is_final: Tensor

    def placed(self, by_step: Tensor) -> Tensor:
        """Reindex `by_step` [T or T + 1, B, ...] from steps to rows. The shape stays the same."""
        envs = torch.arange(by_step.shape[1], device=by_step.device)
        return by_step[self.step[: len(by_step)].clamp(0, len(by_step) - 1), envs]


def placement(truncated: Tensor, starts_final: Tensor, horizon: int) -> Placement:
    """Reserve a row for the final observation after each step in `truncated` [n, B], shifting later steps.

    `starts_final` [B] is true where row 0 holds a final observation from the previous batch.
    """
    rows = torch.arange(horizon + 1, device=truncated.device)[:, None]
    is_final = torch.zeros((horizon + 1, truncated.shape[1]), dtype=torch.bool, device=truncated.device)
    is_final.scatter_(0, rows[: len(truncated)] + starts_final + truncated.cumsum(0), truncated)
    is_final[0] |= starts_final
    return Placement((rows - is_final.cumsum(0)).clamp(max=len(truncated)), is_final)


def episode_sums(reward: Values, valid: Values, ended: Values, so_far: Values) -> Values:
    """Returns the running episode return and length [T, 2, B], and updates `so_far` [2, B] in place."""
    xp = namespace(reward)
    sums = xp.stack([widened(xp.where(valid, reward, 0)), widened(valid)], 1)
    sums[0] += so_far
    continues = ~ended[:, None]
    so_far[...] = running_sums(sums, continues[:-1])[-1] * continues[-1]
    return sums  # type: ignore[no-any-return]


def has_legal(mask: Any, spans: Sequence[tuple[int, int]]) -> list[Any]:
    """Returns, for each action part of `mask` [..., M], whether that part has a legal action."""
    return [mask[..., start:end].any(-1) for start, end in spans]


def fill_final_masks(mask: Tensor, is_final: Tensor, spans: Sequence[tuple[int, int]]) -> None:
    """Fill a final observation's empty mask from the previous row, because it may be bootstrapped from."""
    for (start, end), any_legal in zip(spans, has_legal(mask[1:], spans), strict=True):
        part = mask[..., start:end]
        part[1:] = torch.where((is_final[1:] & ~any_legal)[..., None], part[:-1], part[1:])


def spread(flags: Tensor, like: Tensor) -> Tensor:
    """Returns `flags` with trailing axes of size 1, so that it broadcasts against `like`."""
    return flags.reshape(*flags.shape, *[1] * (like.ndim - flags.ndim))
