"""Trained policies, plain functions and random play, behind one call."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from gymnasium.spaces import Box

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.masks import MaskReader
from rlkit.agents import Agent
from rlkit.agents.actions import distribution_for
from rlkit.capture import map_nested
from rlkit.errors import PolicyError, UsageError, describe
from rlkit.evaluation.policy import Policy
from rlkit.system.working_folder import WorkingFolder

AnyPolicy = Policy | Agent | Callable[..., Any] | Literal["random"]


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
