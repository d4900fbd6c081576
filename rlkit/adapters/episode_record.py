"""What it takes to bring an env back to where it is, without storing the env."""

from typing import Any

import numpy as np

from rlkit.adapters import spaces
from rlkit.buffers import Array, leaves

# An episode longer than this is not recorded, which bounds the memory and the time to resume.
MOST_STEPS = 100_000


class EpisodeRecord:
    """The env's seed, its generators as they were before its last reset, and its actions since."""

    __slots__ = ("_chunks", "_owners", "_steps", "generators", "seed")

    def __init__(self, env: Any, seed: int) -> None:
        self.seed = seed
        self._owners = [
            env.unwrapped,
            *spaces.leaf_spaces(env.action_space),
            *spaces.leaf_spaces(env.observation_space),
        ]
        self.generators: list[Any] | None = None
        """None in the first episode, which follows from the seed."""
        self._chunks: list[list[Array]] = []
        self._steps = 0

    def before_reset(self) -> None:
        self.generators, self._chunks, self._steps = self.generator_states(), [], 0

    def add(self, actions: Any) -> None:
        self._steps += len(leaves(actions)[0])
        if self._steps <= MOST_STEPS:
            self._chunks.append(leaves(actions))
        else:
            self._chunks = []

    def actions(self) -> list[Array]:
        """Their leaves, or none if there is no whole record."""
        return [np.concatenate(chunks) for chunks in zip(*self._chunks, strict=True)]

    def generator_states(self) -> list[Any]:
        return [
            getattr(getattr(owner.np_random, "bit_generator", None), "state", None) for owner in self._owners
        ]

    def set_generators(self, states: list[Any]) -> None:
        for owner, state in zip(self._owners, states, strict=True):
            if state is not None:
                owner.np_random.bit_generator.state = state
