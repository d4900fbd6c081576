"""Builds the `Past` with which a recurrent agent reads stored sequences."""

import numpy as np
from torch import Tensor

from rlkit.agents.network_agent import NetworkAgent
from rlkit.buffers import Array, ArrayOrTensor, Field, leaves
from rlkit.buffers.arrays import Values, namespace, placed_like, to_host
from rlkit.capture import uploaded
from rlkit.models import Past
from rlkit.models.recurrent import find_cuts


def past_along(
    agent: NetworkAgent,
    state: ArrayOrTensor,
    first: ArrayOrTensor,
    action: Field | Tensor,
    reward: Values,
    placed_first: ArrayOrTensor | None = None,
) -> Past:
    """Returns the `Past` for n sequences of L rows that start from `state`.

    `first` is [L, n], and `action` and `reward` cover all rows but the last. A caller that already has
    `first` on the device of `state` can pass it as `placed_first`.
    """
    xp, size, (first,) = namespace(state), agent.memory.hidden_size, to_host([first])
    previous = xp.concatenate([state[None, :, size:], agent.memory.previous.pack(leaves(action), reward)])
    placed_first = placed_like(first, previous) if placed_first is None else placed_first
    previous = xp.where(placed_first[..., None], 0, previous)
    hidden, flat = uploaded([state[:, :size], previous.reshape(first.size, previous.shape[2])], agent.device)
    return Past(hidden, flat, first)


def past_by_seat(
    agent: NetworkAgent, state: Array, seat: Array, first: Array, action: Field, reward: Array
) -> Past:
    """Like `past_along`, for columns that hold one seat after another. `state` is [n, seats, size]."""
    size, (n, n_seats) = agent.memory.hidden_size, state.shape[:2]
    past = past_along(agent, np.zeros_like(state[:, 0]), first, action, reward)
    rows, columns = np.nonzero(np.diff(seat, axis=0, prepend=-1))
    resumed = uploaded([rows * n + columns, state[columns, seat[rows, columns], size:]], agent.device)
    owners = np.full(seat.shape, -1)
    owners[rows, columns] = columns * n_seats + seat[rows, columns]
    segment_owners = owners.T[first.T]  # in the order of `find_cuts`
    cuts = find_cuts(first, False) | {"columns": segment_owners.clip(0), "goes_on": segment_owners >= 0}
    (hidden,) = uploaded([state[:, :, :size].reshape(-1, size)], agent.device)
    return Past(hidden, past.previous.index_copy(0, *resumed), first, cuts=cuts)
