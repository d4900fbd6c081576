"""Trained policies, plain functions and random play, behind one call."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.masks import MaskReader
from rlkit.agents import Agent
from rlkit.agents.actions import distribution_for
from rlkit.buffers import Array, allocate, leaves
from rlkit.capture import map_nested
from rlkit.errors import PolicyError, UsageError, describe
from rlkit.evaluation.policy import Policy, policy_spec
from rlkit.system.resources import torch_threads
from rlkit.system.working_folder import WorkingFolder

AnyPolicy = Policy | Agent | Callable[..., Any] | Literal["random"]
_MAX_ROWS = 64
# Up to these sizes, a call costs little more for all of its rows than for one.
_CHEAP_PRODUCTS = 2**22
_CHEAP_VALUES = 2**16


class Player(Protocol):
    """A policy as the episode loop sees it. Each episode under way has one of its `rows`."""

    rows: int
    has_fixed_spaces: bool
    """Whether an env's spec need not be read for each episode."""

    @property
    def spec(self) -> EnvSpec | None:
        """What it was trained on."""

    def clear(self) -> None:
        """Drop any episodes under way."""

    def begin(self, row: int, env: Any, spec: EnvSpec, seed: int) -> None: ...

    def see(self, row: int, observation: Any, mask: Any, info: Any, reward: float) -> None:
        """Take an env's raw observation, raw mask (or None), info and last reward."""

    def input_of(self, row: int) -> bytes:
        """What it last saw there. A player of one row need not say."""

    def act(self, rows: list[int]) -> list[Any]:
        """An action for `env.step`, for each of these."""


def spec_of(policy: AnyPolicy) -> EnvSpec | None:
    """That of a trained policy."""
    return policy.spec if isinstance(policy, Policy | Agent) else None


class SinglePlayer:
    """A function, random play or a `Policy` with code of its own, one episode at a time."""

    rows, has_fixed_spaces = 1, False
    _act: Callable[[Any, Any, Any, float], Any]

    def __init__(self, policy: AnyPolicy, stochastic: bool, folder: WorkingFolder) -> None:
        self._policy, self._stochastic, self._folder, self.spec = policy, stochastic, folder, spec_of(policy)

    def clear(self) -> None:
        """Nothing: `begin` replaces all that it holds."""

    def begin(self, row: int, env: Any, spec: EnvSpec, seed: int) -> None:
        policy = self._policy
        if isinstance(policy, Policy):
            policy.reset(seed)
            self._act = lambda observation, mask, _, reward: policy.act(
                observation, mask, reward=reward, stochastic=self._stochastic
            )
        else:
            reader = MaskReader(spec.action_space, spec.mask_source) if spec.mask_source else None
            act = _random(spec, seed) if policy == "random" else _plain(policy, env, spec, self._folder)
            self._act = lambda observation, mask, info, _: act(
                observation, reader.read(mask).astype(bool) if reader else None, info
            )

    def see(self, row: int, observation: Any, mask: Any, info: Any, reward: float) -> None:
        self._seen = observation, mask, info, reward

    def input_of(self, row: int) -> bytes:
        return b""

    def act(self, rows: list[int]) -> list[Any]:
        return [self._act(*self._seen)]


def _plain(function: Any, env: Any, spec: EnvSpec, folder: WorkingFolder) -> Callable[..., Any]:
    """It takes the observation, perhaps the mask, and perhaps keywords named `info` and `env`."""
    if isinstance(function, type):
        function = folder.outside(function)()  # afresh for each episode, so that it may keep state
    if not callable(function):
        raise UsageError(f"A policy must be a trained one, a function, or 'random', not {function!r}")
    later = list(inspect.signature(function).parameters.values())[1:]
    names = [parameter.name for parameter in later]
    required = (p.name for p in later if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    mask_name = next((name for name in names if "mask" in name), None) or next(
        (name for name in required if name not in ("info", "env")), None
    )
    check = values.observation_reader(spec.action_space, "its action")
    if "env" not in names and folder.has_moved():  # one that takes the env may step it, to look ahead
        function = folder.outside(function)

    def act(observation: Any, mask: Any, info: Any) -> Any:
        offered = {"info": info, "env": env, mask_name: mask}
        try:
            action = function(observation, **{name: offered[name] for name in names if name in offered})
            # An env may well take an action from outside its space, and reward it.
            check(action)
        except Exception as error:
            raise PolicyError(f"The policy failed: {describe(error)}") from error
        return action

    return act


def _random(spec: EnvSpec, seed: int) -> Callable[..., Any]:
    """Uniform over the legal values of each part, from a stream that is not the env's."""
    space, generator = copy.deepcopy(spec.action_space), seeding.generator(seed, seeding.Stream.ACTIONS)
    space.seed(seeding.derive_seeds(seed, seeding.Stream.ACTIONS)[0])
    uniform, for_env = distribution_for(spec), values.actions_for_env(space)

    def act(_observation: Any, mask: Any, _info: Any) -> Any:
        logits, noise = torch.zeros(1, uniform.size), uniform.noise(generator, 1)
        with torch.no_grad():
            drawn = uniform.sample(
                logits, None if mask is None else torch.from_numpy(mask[None]), torch.from_numpy(noise)
            )
        drawn = map_nested(torch.Tensor.numpy, drawn)
        pairs = zip(spaces.leaf_spaces(space), drawn if isinstance(drawn, list) else [drawn], strict=True)
        chosen = (leaf.sample()[None] if isinstance(leaf, Box) else value for leaf, value in pairs)
        return values.one_by_one(for_env(spaces.tree(space, chosen)), space)[0]

    return act


def cheap_batch_size(agent: Agent) -> int:
    """How many rows `agent` takes at about the cost of one, judged by its size alone."""
    shapes = [leaf.shape or () for leaf in spaces.leaf_spaces(policy_spec(agent).observation_space)]
    # A weight may be used at each pixel of an image, or at each row of a set. A table is only looked up.
    positions = max(math.prod(shape[:-1]) for shape in shapes)
    weights = sum(p.numel() for name, p in agent.named_parameters() if not name.endswith(".table"))
    by_products = _CHEAP_PRODUCTS // max(1, weights * positions)
    rows = min(_MAX_ROWS, by_products, _CHEAP_VALUES // sum(map(math.prod, shapes)))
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
