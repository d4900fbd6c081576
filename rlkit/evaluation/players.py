"""Trained policies, plain functions and random play, behind one call."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Literal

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
Player = Callable[[Any, Any, Any, float], Any]
"""From an env's raw observation, raw mask (or None), info and last reward, to an action."""


def spec_of(policy: AnyPolicy) -> EnvSpec | None:
    """That of a trained policy."""
    return policy.spec if isinstance(policy, Policy | Agent) else None


def player_for(
    policy: AnyPolicy, env: Any, spec: EnvSpec, seed: int, stochastic: bool, folder: WorkingFolder
) -> Player:
    """`policy`, ready for one episode of `env`."""
    if isinstance(policy, Policy):
        if difference := policy.spec.difference(spec):
            raise UsageError(f"The policy was trained on another kind of env: here, {difference}.")
        policy.reset(seed)
        return lambda observation, mask, _, reward: policy.act(
            observation, mask, reward=reward, stochastic=stochastic
        )
    reader = MaskReader(spec.action_space, spec.mask_source) if spec.mask_source else None
    act = _random(spec, seed) if policy == "random" else _plain(policy, env, spec, folder)
    return lambda observation, mask, info, _: act(
        observation, reader.read(mask).astype(bool) if reader else None, info
    )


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
