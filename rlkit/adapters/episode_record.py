"""What it takes to bring an env back to the middle of an episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.adapters import spaces
from rlkit.adapters.attributes import Assignment, Attributes
from rlkit.adapters.spaces import Env
from rlkit.buffers import Array, Field, leaves
from rlkit.buffers.storable import is_storable

# An episode longer than this is not recorded, which bounds the memory and the time to resume.
MAX_STEPS = 100_000


class EpisodeRecord:
    """The env's seed, all that is known of it just before its reset, and what was done to it since."""

    __slots__ = (
        "_attributes",
        "_changes",
        "_chunks",
        "_env_state",
        "_owners",
        "_steps",
        "generators",
        "seed",
    )

    def __init__(
        self, env: Env, seed: int, attributes: Sequence[Assignment], env_state: dict[str, object]
    ) -> None:
        self.seed, self._attributes, self._env_state = seed, attributes, env_state
        self._owners: list[Env | spaces.Space] = [
            env.unwrapped,
            *spaces.leaf_spaces(env.action_space),
            *spaces.leaf_spaces(env.observation_space),
        ]
        self.generators: list[object] | None = None
        """None in the first episode, which the seed alone determines."""
        self._chunks: list[list[Array]] = []
        self._changes: list[tuple[int, Assignment]] = []
        """The attributes that were set during the episode, each after so many steps."""
        self._steps = 0

    def before_reset(self, env_state: dict[str, object]) -> None:
        if self._changes:
            self._merge_changes()
        self.generators, self._chunks, self._steps, self._env_state = (
            self.generator_states(),
            [],
            0,
            env_state,
        )

    def add_actions(self, actions: Field) -> None:
        self._steps += len(leaves(actions)[0])
        if self._steps <= MAX_STEPS:
            self._chunks.append(leaves(actions))
        else:
            self._chunks = []
            self._merge_changes()

    def add_change(self, steps: int, assignment: Assignment) -> None:
        self._changes.append((steps, assignment))

    def state_dict(self) -> dict[str, object]:
        """`actions` holds the leaves of the actions, and is empty if there is no complete record."""
        return {
            "seed": self.seed,
            "generators": self.generators,
            "space_generators": self.generator_states()[1:],
            "actions": [np.concatenate(chunks) for chunks in zip(*self._chunks, strict=True)],
            "attributes": [tuple(each) for each in self._attributes if is_storable(each)],
            "changes": [(steps, tuple(each)) for steps, each in self._changes if is_storable(each)],
            "env_state": self._env_state,
        }

    def generator_states(self) -> list[object]:
        return [
            getattr(getattr(owner.np_random, "bit_generator", None), "state", None) for owner in self._owners
        ]

    def set_generators(self, states: list[Any]) -> None:
        for owner, state in zip(self._owners, states, strict=True):
            if state is not None:
                owner.np_random.bit_generator.state = state

    def set_space_generators(self, states: list[Any]) -> None:
        """No replay can restore these, where spaces are class attributes that other envs seed and share."""
        self.set_generators([None, *states])

    def _merge_changes(self) -> None:
        merged = Attributes()
        merged.add(*self._attributes, *(each for _, each in self._changes))
        self._attributes, self._changes = merged.all(), []
