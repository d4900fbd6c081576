"""The recurrent states of the seats of games."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.buffers import Array


class SeatMemories:
    """A recurrent agent's states [2, B, S, size]: each seat's before its latest turn, and after it."""

    def __init__(self, states: Array, fields: Mapping[str, Any], takes_reward: bool) -> None:
        self.states, self._takes_reward, self._envs = states, takes_reward, np.arange(states.shape[1])
        self._seat, self._reward, self._first = fields["seat"], fields["reward"], fields["first"]

    def keep(self, row: object, has_played: Array, before: Array, after: Array) -> None:
        played = self._envs[has_played], self._seat[row][has_played]
        self.states[0][played], self.states[1][played] = before[has_played], after[has_played]

    def at(self, row: object) -> Array:
        """Returns the state [B, size] of the seat whose turn is in `row`."""
        state: Array = self.states[1][self._envs, self._seat[row]]
        if self._takes_reward:
            state[:, -1] = self._reward[row]
        state[self._first[row]] = 0
        return state
