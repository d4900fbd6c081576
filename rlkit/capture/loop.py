"""A function that is applied row after row, as in a scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From the carry and a row of each input, to the next carry and a row of each output."""


class Loop(NamedTuple):
    """The tensors of a loop over T rows. They should keep their addresses from one run to the next."""

    carry: list[Tensor]
    """A run starts from these values, and replaces them with the last."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    """Like the inputs, each [T, ...]."""

    @torch.no_grad()
    def first_rows(self, step: Step, count: int) -> list[Tensor]:
        """Of the outputs, worked out eagerly and with nothing changed."""
        carry, rows = [each.clone() for each in self.carry], []
        for row in range(min(count, len(self.inputs[0]))):
            after, outputs = step(carry, [each[row] for each in self.inputs])
            carry = list(after)
            rows.append(outputs)
        return [torch.stack(each) for each in zip(*rows, strict=True)]


class LoopShape(NamedTuple):
    """Makes an engine run a graph as a loop.

    The graph's inputs start with the carry and then the rows, and its outputs with the carry. The engine is
    bound to whole inputs and outputs in place of their rows.
    """

    carried: int
    sliced: int
    length: int
