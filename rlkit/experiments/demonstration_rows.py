"""Demonstrations as an agent's inputs, taken from where they lie, a few rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from rlkit.agents import ActorCriticAgent
from rlkit.buffers import Array, Tree, leaves, to_device


class DemonstrationRows:
    """Nothing is padded, so batch norm sees only real steps.

    A recurrent agent gets whole episodes end to end, and its memory runs them side by side.
    """

    def __init__(self, steps: Tree, agent: ActorCriticAgent) -> None:
        self._steps, self._agent = steps, agent
        self.observation, self.mask = leaves(steps.observation), steps.mask if "mask" in steps else None
        self.valid = np.flatnonzero(steps.valid)
        self.episode = np.cumsum(steps.first) - 1
        """Each row's episode."""
        self.least_at_once = int(np.bincount(self.episode).max()) if agent.state_size else 1

    def shuffled(self, generator: np.random.Generator) -> Array:
        """Each valid row once."""
        if not self._agent.state_size:
            return generator.permutation(self.valid)
        places = generator.permutation(self.episode[-1] + 1)
        return self.valid[np.argsort(places[self.episode[self.valid]], kind="stable")]

    def with_their_past(self, rows: Array) -> Array:
        """These rows in order, and all others that the agent needs to score them."""
        if not self._agent.state_size:
            return rows
        return np.flatnonzero(np.isin(self.episode, self.episode[rows]))

    def parts(self, rows: Array, most: int) -> Iterator[Array]:
        """Of at most `most` rows each, as far as that splits no episode of a recurrent agent."""
        if not self._agent.state_size:
            # Near-equal, so that no gradient step rests on a few leftovers.
            yield from np.array_split(rows, math.ceil(len(rows) / most))
            return
        cuts, start = np.flatnonzero(self._steps.first[rows]), 0
        cuts = np.append(cuts[cuts < len(rows) - 1], len(rows))  # since batch norm cannot take a lone row
        while start < len(rows):
            soonest = np.searchsorted(cuts, min(start + 2, len(rows)))
            stop = cuts[max(soonest, np.searchsorted(cuts, start + most, "right") - 1)]
            yield rows[start:stop]
            start = stop

    def score(self, rows: Array) -> tuple[Tensor, Tensor, Tensor]:
        """The demonstrated action's log-probability, the entropy and the value of one of the `parts`."""
        agent, steps, past = self._agent, self._steps, None
        if agent.state_size:
            state, column = np.zeros((1, agent.state_size), np.float32), rows[:, None]
            before = column[:-1]
            past = agent.past_along(state, steps.first[column], steps.action[before], steps.reward[before])

        def take(field: Array) -> Tensor:
            return to_device(field[rows], agent.device)

        action: Any = [*map(take, leaves(steps.action))]
        action = action if isinstance(steps.action, Tree) else action[0]
        mask = None if self.mask is None else take(self.mask)
        return agent.score([*map(take, self.observation)], mask, action, past)
