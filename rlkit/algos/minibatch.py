"""What a loss is given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rlkit.buffers import Array
from rlkit.capture import map_nested


class Source(NamedTuple):
    """Where the fields of an update's minibatches come from."""

    layout: dict[str, Any]
    """The fields that a draw brings along, as nests of places among its arrays."""
    columns: dict[str, Any]
    """The fields that are picked from longer tensors, by the draw's field `rows`."""
    past: Any = None
    """For a recurrent agent, whose every draw has a source of its own."""


class Microbatch(NamedTuple):
    """A minibatch, or as much of one as goes through the network at once."""

    source: Source
    arrays: Sequence[Array]
    steps: int
    """Its rows that count."""


class Minibatch:
    """N steps, as tensors on the agent's device. A field costs nothing unless it is read.

    An algorithm adds fields of its own, such as PPO's `advantage`.
    """

    observation: Any
    """[N, ...], raw. For a Dict or Tuple space, a dict or tuple of tensors."""
    mask: Tensor | None
    action: Any
    """[N, ...] in the env's units. For a Dict or Tuple space, the list of its leaves."""
    reward: Tensor
    next_observation: Any
    """It has no meaning after a termination."""
    next_mask: Tensor | None
    weight: Tensor
    """[N]. A mean over the steps is `(weight * x).mean()`. Rows that only fill a shape have 0."""
    past: Any
    """What a recurrent agent takes beside the observations. None for any other."""

    def __init__(self, source: Source, tensors: Sequence[Tensor]) -> None:
        self._source, self._tensors, self.past = source, tensors, source.past

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        layout, columns, _ = self._source
        if name in layout:
            value = map_nested(lambda place: self._tensors[place], layout[name], int)
        elif name in columns:
            rows = self._tensors[layout["rows"]]
            value = map_nested(lambda column: column.index_select(0, rows), columns[name])
        else:
            raise AttributeError(f"This minibatch has no {name!r}. It has {', '.join([*layout, *columns])}.")
        setattr(self, name, value)
        return value
