"""Players: one interface through which the episode loop runs policies, functions and random play.

`BatchPlayer` runs an agent on many episodes at once. `SinglePlayer` runs anything else, one at a time.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol, cast

import numpy as np
from gymnasium.spaces import Box

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.game_env import GameEnv
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.padded_spaces import PaddedSet
from rlkit.adapters.spaces import Env, Info
from rlkit.agents import Agent, NetworkAgent
from rlkit.agents.network_agent import critic_keys, policy_spec
from rlkit.agents.scripted import FunctionPolicy, RandomPolicy
from rlkit.buffers import Array, Field, allocate, leaves
from rlkit.errors import UsageError
from rlkit.evaluation.policy import Policy
from rlkit.system.resources import torch_threads
from rlkit.system.working_folder import WorkingFolder

AnyPolicy = Policy | Agent | Callable[..., object] | Literal["random"]
_ActionFunction = Callable[[object, Array | None, Info], object]
"""Maps an observation, a mask and an info to an action."""
_MAX_BATCH_SIZE = 64
# Up to this many multiplications and input values, a batched call costs little more than a single one.
_CHEAP_PRODUCTS = 2**22
_CHEAP_VALUES = 2**16


class Player(Protocol):
    """A policy as the episode loop sees it. Each active episode has one row, its position in the batch."""

    batch_size: int
    has_fixed_spaces: bool
    """If true, an env's spec need not be read again for each episode."""

    def misfit(self, spec: EnvSpec) -> str | None:
        """Returns why a trained policy cannot act in an env with this spec, or None."""

    def clear(self) -> None:
        """Drop all active episodes."""

    def begin(self, row: int, env: Env, spec: EnvSpec, seed: int) -> None: ...

    def observe(self, row: int, observation: object, mask: object, info: Info, reward: float) -> None:
        """Store an env's raw observation, raw mask (or None), info and last reward."""

    def input_of(self, row: int) -> bytes:
        """The row's last observation as bytes. A player with a batch size of 1 may return no bytes."""

    def act(self, rows: list[int]) -> list[object]:
        """Returns an action for `env.step` for each of `rows`."""


def spec_of(policy: object) -> EnvSpec | None:
    """Returns a trained policy's env spec, or None for a function or random play."""
    return policy.spec if isinstance(policy, Policy | Agent) else None


def misfit(agent: Agent, spec: EnvSpec) -> str | None:
    """Returns why `agent` cannot act in an env with this spec, at whatever size its weights allow."""
    own = policy_spec(agent)
    if isinstance(agent, NetworkAgent) and agent.pick:
        sizes = agent.sizes()
        own = sizes.spec_at(sizes.for_acting_in(spec)).without(critic_keys(agent))
    return own.difference(spec, with_caps=False)


class SinglePlayer:
    """Plays one episode at a time, with a function, random actions or a `Policy` with overridden methods."""

    batch_size, has_fixed_spaces = 1, False
    _act: Callable[[object, object, Info, float], object]

    def __init__(self, policy: AnyPolicy, stochastic: bool, folder: WorkingFolder) -> None:
        self._policy, self._stochastic, self._folder = policy, stochastic, folder

    def misfit(self, spec: EnvSpec) -> str | None:
        return misfit(self._policy.agent, spec) if isinstance(self._policy, Policy) else None

    def clear(self) -> None:
        """Does nothing, because `begin` replaces all of the state."""

    def begin(self, row: int, env: Env, spec: EnvSpec, seed: int) -> None:
        policy = self._policy
        if isinstance(policy, Policy):
            policy.reset(seed)
            self._act = lambda observation, mask, _, reward: policy.act(
                observation, mask, reward=reward, stochastic=self._stochastic
            )
        else:
            reader = MaskReader(spec.action_space, spec.mask_source) if spec.mask_source else None
            act = (
                _random_policy(spec, seed)
                if policy == "random"
                else _function_policy(policy, env, spec, seed, self._folder)
            )
            self._act = lambda observation, mask, info, _: act(
                observation, reader.read(mask).astype(bool) if reader else None, info
            )

    def observe(self, row: int, observation: object, mask: object, info: Info, reward: float) -> None:
        self._inputs = observation, mask, info, reward

    def input_of(self, row: int) -> bytes:
        return b""

    def act(self, rows: list[int]) -> list[object]:
        return [self._act(*self._inputs)]


def _function_policy(
    function: object, env: Env, spec: EnvSpec, seed: int, folder: WorkingFolder
) -> _ActionFunction:
    """Wraps a user's function of the observation and, optionally, a mask and further keywords."""
    if isinstance(function, type):
        function = folder.outside(function)()  # a new instance per episode, so that it may keep state
    if not callable(function):
        raise UsageError(f"A policy must be a trained one, a function, or 'random', not {function!r}")
    policy = FunctionPolicy(function, spec.action_space)
    if "env" not in policy.names and folder.has_moved():  # one that takes `env` may step it to look ahead
        policy.function = folder.outside(function)
    offered: dict[str, object] = {"env": env}
    if isinstance(env, GameEnv):
        offered = {"env": env.env, "seat": env.game_spec.seats[env.seat]}
    if "generator" in policy.names:
        offered["generator"] = seeding.generator(seed, seeding.Stream.ACTIONS)
    return lambda observation, mask, info: policy(observation, mask, {**offered, "info": info})


def _random_policy(spec: EnvSpec, seed: int) -> _ActionFunction:
    """Its random numbers are independent of the env's."""
    space, generator = copy.deepcopy(spec.action_space), seeding.generator(seed, seeding.Stream.ACTIONS)
    space.seed(seeding.derive_seeds(seed, seeding.Stream.ACTIONS)[0])
    policy = RandomPolicy(spec)
    return lambda _observation, mask, _info: policy(mask, generator, space, Box.sample)


def cheap_batch_size(agent: Agent) -> int:
    """The batch size that costs `agent` about as much as one sample, estimated from its size alone."""
    shapes = [leaf.shape or () for leaf in spaces.leaf_spaces(policy_spec(agent).observation_space)]
    # A weight may be applied at each pixel of an image or element of a set. Tables are only looked up.
    positions = max(math.prod(shape[:-1]) for shape in shapes)
    weights = sum(p.numel() for name, p in agent.named_parameters() if not name.endswith(".table"))
    by_products = _CHEAP_PRODUCTS // max(1, weights * positions)
    batch_size = min(_MAX_BATCH_SIZE, by_products, _CHEAP_VALUES // sum(map(math.prod, shapes)))
    return batch_size if batch_size >= 4 else 1


class BatchPlayer:
    """Runs an agent on a batch. Each active episode's row holds its input, noise and recurrent state.

    With `pads`, every call computes all rows, including unused ones. A network's rounding depends on the
    batch size, so padding keeps an episode bit-identical whichever episodes are played alongside it.
    """

    has_fixed_spaces = True

    def __init__(self, agent: Agent, batch_size: int, pads: bool, stochastic: bool) -> None:
        self.batch_size, self._pads, self._stochastic = batch_size, pads, stochastic
        self._reward = np.zeros(batch_size, np.float32)
        self._state = np.zeros((batch_size, agent.state_size), np.float32) if agent.state_size else None
        self._generators: dict[int, np.random.Generator] = {}
        self._use(agent)
        self._begin_actions()
        self.clear()

    def _use(self, agent: Agent) -> None:
        self._agent, self._actor, self.spec = agent, agent.actor(), policy_spec(agent)
        self._sizes = agent.sizes() if isinstance(agent, NetworkAgent) else None
        self._has_caps = any(
            isinstance(leaf, PaddedSet) for leaf in spaces.leaf_spaces(self.spec.observation_space)
        )
        self._read_observation = values.observation_reader(self.spec.observation_space)
        self._observation = allocate(spaces.example(self.spec.observation_space), (self.batch_size,))
        self._leaves = leaves(self._observation)

    def _begin_actions(self) -> None:
        self._actions_for_env = values.actions_for_env(self.spec.action_space)
        noise_shape = self.batch_size, self._agent.noise_size
        self._noise = np.zeros(noise_shape, np.float32) if self._stochastic else None
        self._mask: Array | None = None

    def misfit(self, spec: EnvSpec) -> str | None:
        """Takes on the env's number of candidates, if the weights allow it."""
        agent, difference = self._agent, misfit(self._agent, spec)
        if (
            not difference
            and self._sizes
            and (sizes := self._sizes.for_acting_in(spec)) != self._sizes.current
        ):
            self._use(cast(NetworkAgent, agent).resized(sizes))
            self._begin_actions()
            self._needs_fill = True
        return difference

    def _make_room(self, observation: object) -> None:
        """Raises the caps of the sets that are larger than any so far."""
        sizes, before = self._sizes, self._leaves
        assert sizes
        if (grown := sizes.grown_for(observation)) != sizes.current:
            self._use(cast(NetworkAgent, self._agent).resized(grown))
            for new, old in zip(self._leaves, before, strict=True):
                new[tuple(map(slice, old.shape))] = old

    def clear(self) -> None:
        self._needs_fill = True
        self._new_rows: list[int] = []
        self._last_call: tuple[slice | Array, Any, Field] | None = None
        if self._state is not None:
            self._state[:] = self._reward[:] = 0

    def begin(self, row: int, env: Env, spec: EnvSpec, seed: int) -> None:
        self._new_rows.append(row)
        if self._noise is not None:
            self._generators[row] = seeding.generator(seed, seeding.Stream.ACTIONS)
        # A policy that trained without masks still obeys those of the env.
        if spec.mask_source and self._mask is None:
            reader = MaskReader(self.spec.action_space, self.spec.mask_source)
            self._read_mask, self._mask = reader.read, np.ones((self.batch_size, spec.mask_size), bool)

    def observe(self, row: int, observation: object, mask: object, info: Info, reward: float) -> None:
        if self._has_caps:
            self._make_room(observation)
        self._observation[row] = self._read_observation(observation)
        if self._mask is not None:
            self._mask[row] = self._read_mask(mask) if mask is not None or self.spec.mask_source else True
        if self._state is not None:
            self._reward[row] = reward
        if self._noise is not None:
            self._noise[row] = self._agent.noise(self._generators[row], 1)[0]

    def input_of(self, row: int) -> bytes:
        return b"".join([leaf[row].tobytes() for leaf in self._leaves])

    def act(self, rows: list[int]) -> list[object]:
        if self._pads and self._needs_fill:
            self._fill_unused(rows)
        if self._state is not None:
            self._advance_state(self._state)
        self._new_rows.clear()
        in_use = np.array(rows)
        indices = slice(None) if self._pads else in_use
        extras = [
            None if field is None else field[indices] for field in (self._mask, self._noise, self._state)
        ]
        with torch_threads(self._agent.useful_threads):
            action, _, hidden = self._actor([leaf[indices] for leaf in self._leaves], *extras)
        self._last_call = indices, hidden, action
        active_actions = action[in_use] if self._pads else action
        return values.one_by_one(self._actions_for_env(active_actions), self.spec.action_space)

    def _fill_unused(self, rows: list[int]) -> None:
        """Fill the unused rows with a real observation, because a model may fail on zeros."""
        unused = np.ones(self.batch_size, bool)
        unused[rows] = False
        for field in self._leaves if self._mask is None else [*self._leaves, self._mask]:
            field[unused] = field[rows[0]]
        self._needs_fill = False

    def _advance_state(self, state: Array) -> None:
        if self._last_call:
            indices, hidden, action = self._last_call
            state[indices] = self._agent.next_state(hidden, action, self._reward[indices])
        state[self._new_rows] = 0
