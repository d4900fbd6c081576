"""The turns of a game on tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlkit.adapters.tensor_group import Results
from rlkit.buffers import Batch
from rlkit.buffers.arrays import running_sums


class TensorTurns:
    """Turns the steps of a game on tensors, which reward every seat at once, into what `SeatSorter` takes.

    A seat learns how its game ended at its first turn of the next.
    """

    def __init__(self, first_seat: Any, n_seats: int) -> None:
        self.seat: Tensor = first_seat.clone()
        """[B]: who is to move."""
        self.owed = self.seat.new_zeros((3, len(first_seat), n_seats)).float()
        """Since each seat's last turn: its reward, whether its game terminated, and whether it goes on."""

    def restart(self, first_seat: Any) -> None:
        self.seat.copy_(first_seat)
        self.owed.zero_()

    def movers(self, results: Results, count: int) -> Tensor:
        """Returns who moved at each step [T, B], of which `count` were taken. Call it once for each batch."""
        # A batch that was stopped before the run's first step has neither key.
        seat = torch.cat([self.seat[None], results.get(("seat",), results["reward",].long() * 0)])
        self.seat.copy_(seat[count])
        rewards = results.get(("seat rewards",), results["reward",][..., None] * self.owed[0])
        self._rewards = rewards.clone()  # the next batch may start before `arrivals` is called
        return seat[:-1]

    def arrivals(self, steps: Any) -> tuple[Batch, Tensor]:
        """Returns the turns, and `follows` for `SeatSorter`."""
        seat, rewards = steps.seat, self._rewards
        seats = torch.arange(rewards.shape[2], device=seat.device)
        moves = (seat[..., None] == seats) & steps.valid[..., None]
        goes_on = ~(steps.terminated | steps.truncated)[..., None]
        is_playing = moves.float()
        is_playing[0] += self.owed[2]
        is_playing = running_sums(is_playing, goes_on[:-1].float()) > 0
        earned = (rewards.where(steps.valid[..., None], 0), steps.terminated[..., None].expand_as(rewards))
        owed = torch.stack([each * is_playing for each in earned], 1)
        owed[0] += self.owed[:2] * ~moves[0]
        owed = running_sums(owed, (~moves[1:, None]).float())
        after = torch.cat([owed, (is_playing & goes_on)[:, None]], 1)
        before = torch.cat([self.owed[None], after[:-1]])
        self.owed.copy_(after[-1])
        own = seat.clamp(0, len(seats) - 1)[:, None, :, None].expand(-1, 3, -1, 1)
        reward, terminated, continues = before.gather(3, own)[..., 0].unbind(1)
        turns = replace(steps, reward=reward, terminated=terminated > 0)
        turns.note_boundaries(steps.boundaries)
        return turns, terminated + continues > 0
