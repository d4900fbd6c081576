"""Describes a scan: a step function applied to each row of [T, ...] inputs in turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""Maps the carry and one row of each input to the next carry and one row of each output."""


class Loop(NamedTuple):
    """The tensors of a loop over T rows. They should keep their addresses from one run to the next."""

    carry: list[Tensor]
    """A run starts from these values, and overwrites them with the final carry."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    """Each input and output is [T, ...]."""

    @torch.no_grad()
    def first_rows(self, step: Step, count: int) -> list[Tensor]:
        """Computes the first `count` rows of each output eagerly, without changing the loop's tensors."""
        carry, rows = [each.clone() for each in self.carry], []
        for row in range(min(count, len(self.inputs[0]))):
            next_carry, outputs = step(carry, [each[row] for each in self.inputs])
            carry = list(next_carry)
            rows.append(outputs)
        return [torch.stack(each) for each in zip(*rows, strict=True)]


class LoopShape(NamedTuple):
    """Tells an engine to run a graph as a loop of `length` steps.

    The graph's inputs start with `carried` carry tensors and then `sliced` rows. Its outputs start with the
    carry. The engine is bound to the whole [T, ...] inputs and outputs instead of single rows.
    """

    carried: int
    sliced: int
    length: int
