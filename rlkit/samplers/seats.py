"""Rearranges a batch of a game's turns, so that each row is followed by its own seat's next turn."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlkit.buffers import Array, Batch, Tree, leaves, map_leaves
from rlkit.buffers.arrays import ArrayOrTensor, namespace, placed_like, to_host


class SeatSorter:
    """Sorts each column by seat, and keeps the order of each seat's turns.

    A seat's latest turn has no successor yet. In this batch it serves as a final observation to bootstrap
    from, and the next batch starts that seat with it. So the result has one more row for each seat.
    """

    def __init__(self, n_seats: int) -> None:
        self._n_seats = n_seats
        self._sorted: Any = None
        self._latest: Any = None
        """[S, B]: each seat's latest turn."""
        self._saved: list[Array] = []

    def __call__(self, turns: Batch, follows: ArrayOrTensor, acts: ArrayOrTensor) -> Batch:
        """In `turns`, a row's reward, `terminated`, duration and info are what its seat got on arriving.

        `follows` [T, B] is true where they belong to the seat's previous turn, and `acts` where the row's
        action was played.
        """
        n_seats, xp, (horizon, n_envs) = self._n_seats, namespace(turns.valid), turns.valid.shape
        names = "observation", "mask", "action", "log_prob", "reward", "terminated", "duration", "info"
        fields = {name: each[:horizon] for name in names if (each := getattr(turns, name)) is not None}
        rows = Tree(fields | {"follows": follows, "acts": acts & turns.valid})
        self._allocate_like(rows, horizon)
        numbers: Any = xp.arange(max(n_seats + horizon + 1, n_envs), device=turns.valid.device)
        envs, places = numbers[:n_envs], numbers[: n_seats + horizon + 1, None]

        # Rows that were not played go last, as does the row that ends a batch's observations.
        every_seat = xp.broadcast_to(places[: n_seats + 1], (n_seats + 1, n_envs))
        seat = xp.concatenate([every_seat[:-1], xp.where(turns.valid, turns.seat, n_seats), every_seat[-1:]])
        order = (seat * len(places) + places).argsort(0)
        seat, target, out = seat[order, envs], order.argsort(0), self._sorted
        out[target[:n_seats], envs] = self._latest
        out[target[n_seats:-1], envs] = rows
        out[-1] = out[-2]

        same_seat = seat[:-1] == seat[1:]
        latest = xp.zeros_like(every_seat)
        latest[xp.where(same_seat, n_seats, seat[:-1]), envs] = places[:-1]
        self._latest = out[latest[:-1], envs]
        valid = out.acts[:-1] & same_seat & out.follows[1:]
        batch = replace(turns, seat=seat.clip(max=n_seats - 1)[:-1], **_outcomes(out, valid))
        batch.note_boundaries(turns.boundaries)
        return batch

    def state_dict(self) -> list[Array]:
        return self._saved if self._latest is None else to_host(leaves(self._latest))

    def load_state_dict(self, saved: list[Array]) -> None:
        self._saved, self._latest = saved, None

    def _allocate_like(self, rows: Tree, horizon: int) -> None:
        """Also after a curriculum has changed the observations' size, which starts new games."""
        forms = [(leaf.shape[1:], leaf.dtype) for leaf in leaves(rows)]
        if self._latest is not None and forms == [(x.shape[1:], x.dtype) for x in leaves(self._latest)]:
            return
        # Copies of a real row, because a network may fail on zeros.
        self._sorted = rows[placed_like(np.zeros(self._n_seats + horizon + 1, np.int64), rows.acts)]
        self._latest = rows[placed_like(np.zeros(self._n_seats, np.int64), rows.acts)]
        self._latest["acts"] = False
        saved, self._saved = self._saved, []
        if [each.shape for each in saved] == [tuple(leaf.shape) for leaf in leaves(self._latest)]:
            for leaf, each in zip(leaves(self._latest), saved, strict=True):
                leaf[...] = placed_like(np.array(each), leaf)


def _outcomes(rows: Tree, valid: Any) -> dict[str, Any]:
    """Returns a batch's fields. What a seat got on arriving at a turn is the outcome of its turn before."""
    xp, fields = namespace(valid), dict(rows.items())

    def of_next_turn(field: Any) -> Any:
        is_valid = valid.reshape(*valid.shape, *[1] * (field.ndim - 2))
        return xp.where(is_valid, field[1:], 0)

    terminated, never = valid & rows.terminated[1:], xp.zeros_like(valid[:1])
    return {
        **{name: fields.get(name) for name in ("observation", "mask")},
        **{name: fields[name][:-1] for name in ("action", "log_prob") if name in fields},
        **{
            name: map_leaves(of_next_turn, fields[name])
            for name in ("reward", "duration", "info")
            if name in fields
        },
        "valid": valid,
        "terminated": terminated,
        "truncated": valid & ~terminated & ~xp.concatenate([valid[1:], never]),
        "first": ~xp.concatenate([never, valid & ~terminated]),
    }
