"""A trained policy that acts for many episodes in one call."""

import math
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.masks import MaskReader
from rlkit.agents import Agent
from rlkit.buffers import Array, allocate, leaves
from rlkit.evaluation.policy import policy_spec
from rlkit.system.resources import torch_threads

_MOST_ROWS = 64
# Up to these sizes, a call costs little more for all of its rows than for one.
_CHEAP_PRODUCTS = 2**22
_CHEAP_VALUES = 2**16


def cheap_rows(agent: Agent) -> int:
    """How many rows `agent` takes at about the cost of one, judged by its size alone."""
    shapes = [leaf.shape or () for leaf in spaces.leaf_spaces(policy_spec(agent).observation_space)]
    # A weight may be used at each pixel of an image, or at each row of a set. A table is only looked up.
    positions = max(math.prod(shape[:-1]) for shape in shapes)
    weights = sum(p.numel() for name, p in agent.named_parameters() if not name.endswith(".table"))
    by_products = _CHEAP_PRODUCTS // max(1, weights * positions)
    rows = min(_MOST_ROWS, by_products, _CHEAP_VALUES // sum(map(math.prod, shapes)))
    return rows if rows >= 4 else 1


class BatchPlayer:
    """Each episode under way has a row, which holds its input, its noise and its recurrent state.

    With `pads`, every call takes all rows, in use or not. A network rounds differently for each number
    of rows, so only then is an episode the same to the last bit whatever is played beside it.
    """

    has_fixed_spaces = True

    def __init__(self, agent: Agent, rows: int, pads: bool, stochastic: bool) -> None:
        self.rows, self._agent, self._pads, self._actor = rows, agent, pads, agent.actor()
        self.spec = spec = policy_spec(agent)
        self._read_observation = values.observation_reader(spec.observation_space)
        self._actions_for_env = values.actions_for_env(spec.action_space)
        self._observation = allocate(spaces.example(spec.observation_space), (rows,))
        self._leaves = leaves(self._observation)
        self._reward = np.zeros(rows, np.float32)
        self._noise = np.zeros((rows, agent.noise_size), np.float32) if stochastic else None
        self._state = np.zeros((rows, agent.state_size), np.float32) if agent.state_size else None
        self._mask: Array | None = None
        self._generators: dict[int, np.random.Generator] = {}
        self.clear()

    def clear(self) -> None:
        self._is_blank = True
        self._begun: list[int] = []
        self._last_call: tuple[Any, Any, Any] | None = None
        if self._state is not None:
            self._state[:] = self._reward[:] = 0

    def begin(self, row: int, env: Any, spec: EnvSpec, seed: int) -> None:
        self._begun.append(row)
        if self._noise is not None:
            self._generators[row] = seeding.generator(seed, seeding.Stream.ACTIONS)
        # A policy that trained without masks still obeys those of the env.
        if spec.mask_source and self._mask is None:
            reader = MaskReader(self.spec.action_space, self.spec.mask_source)
            self._read_mask, self._mask = reader.read, np.ones((self.rows, spec.mask_size), bool)

    def see(self, row: int, observation: Any, mask: Any, info: Any, reward: float) -> None:
        self._observation[row] = self._read_observation(observation)
        if self._mask is not None:
            self._mask[row] = self._read_mask(mask) if mask is not None or self.spec.mask_source else True
        if self._state is not None:
            self._reward[row] = reward
        if self._noise is not None:
            self._noise[row] = self._agent.noise(self._generators[row], 1)[0]

    def input_of(self, row: int) -> bytes:
        return b"".join([leaf[row].tobytes() for leaf in self._leaves])

    def act(self, rows: list[int]) -> list[Any]:
        if self._pads and self._is_blank:
            self._fill_unused(rows)
        if self._state is not None:
            self._advance(self._state)
        self._begun.clear()
        in_use = np.array(rows)
        taken = slice(None) if self._pads else in_use
        rest = [None if field is None else field[taken] for field in (self._mask, self._noise, self._state)]
        with torch_threads(self._agent.useful_threads):
            action, _, hidden = self._actor([leaf[taken] for leaf in self._leaves], *rest)
        self._last_call = taken, hidden, action
        wanted = action[in_use] if self._pads else action
        return values.one_by_one(self._actions_for_env(wanted), self.spec.action_space)

    def _fill_unused(self, rows: list[int]) -> None:
        """With a real observation, since a model may fail on zeros."""
        unused = np.ones(self.rows, bool)
        unused[rows] = False
        for field in self._leaves if self._mask is None else [*self._leaves, self._mask]:
            field[unused] = field[rows[0]]
        self._is_blank = False

    def _advance(self, state: Array) -> None:
        if self._last_call:
            taken, hidden, action = self._last_call
            state[taken] = self._agent.next_state(hidden, action, self._reward[taken])
        state[self._begun] = 0
