"""The minibatch that a loss receives, and the arrays that it is built from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rlkit.buffers import Array
from rlkit.capture import map_nested


class Source(NamedTuple):
    """Where the fields of an update's minibatches come from."""

    layout: dict[str, Any]
    """The fields that each microbatch carries, as nested indices into its `arrays`."""
    columns: Mapping[str, object]
    """The fields that are gathered from longer tensors, at the microbatch's `source_indices`."""
    past: object = None
    """The history for a recurrent agent. Each microbatch then has its own source."""


class Microbatch(NamedTuple):
    """A minibatch, or as much of one as goes through the network at once."""

    source: Source
    arrays: Sequence[Array]
    steps: int
    """The number of valid steps, without padding."""


class Minibatch:
    """N steps, as tensors on the agent's device. A field costs nothing unless it is read.

    An algorithm adds fields of its own, such as PPO's `advantage`.
    """

    observation: Any
    """[N, ...], raw. For a Dict or Tuple space, a dict or tuple of tensors."""
    mask: Tensor | None
    """[N, M]: true where an action is legal. None for an env without masks."""
    action: Any
    """[N, ...] in the env's units. For a Dict or Tuple space, the list of its leaves."""
    reward: Tensor
    """[N]. From a replay, it is the discounted sum over `n_step` steps, divided by `reward_scale`."""
    next_observation: Any
    """Meaningless after a termination."""
    next_mask: Tensor | None
    """The mask of `next_observation`."""
    weight: Tensor
    """[N]. A mean over the steps is `(weight * x).mean()`. Padding has weight 0."""
    info: dict[str, Tensor]
    """The sampler's `step_info_keys`, each [N, ...] in float32. Minibatches from a replay have none."""
    past: Any
    """The history that a recurrent agent takes with the observations. None for other agents."""

    def __init__(self, source: Source, tensors: Sequence[Tensor]) -> None:
        self._source, self._tensors, self.past = source, tensors, source.past

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        layout, columns, _ = self._source
        if name in layout:
            value = map_nested(lambda index: self._tensors[index], layout[name], int)
        elif name in columns:
            indices = self._tensors[layout["source_indices"]]
            value = map_nested(lambda column: column.index_select(0, indices), columns[name])
        else:
            raise AttributeError(f"This minibatch has no {name!r}. It has {', '.join([*layout, *columns])}.")
        setattr(self, name, value)
        return value
