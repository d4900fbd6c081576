"""Policies that are not networks: the user's functions, and random play."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from rlkit.adapters import EnvSpec, spaces, values
from rlkit.agents.actions import distribution_for
from rlkit.buffers import Array
from rlkit.capture import map_nested
from rlkit.errors import PolicyError, describe

_OFFERED = "info", "env", "seat", "generator"


class FunctionPolicy:
    """Calls a function of the observation and, optionally, a mask and the keywords in `_OFFERED`."""

    def __init__(self, function: Callable[..., object], action_space: spaces.Space) -> None:
        extras = list(inspect.signature(function).parameters.values())[1:]
        self.function, self.names = function, [parameter.name for parameter in extras]
        required = (p.name for p in extras if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
        self._mask_name = next((name for name in self.names if "mask" in name), None) or next(
            (name for name in required if name not in _OFFERED), None
        )
        self._check = values.observation_reader(action_space, "its action")

    def __call__(self, observation: object, mask: Array | None, offered: Mapping[str, object]) -> object:
        available = {**offered, self._mask_name or "": mask}
        try:
            action = self.function(
                observation, **{name: available[name] for name in self.names if name in available}
            )
            # Check here, because an env may accept and reward an action outside its space.
            self._check(action)
        except Exception as error:
            raise PolicyError(f"The policy failed: {describe(error)}") from error
        return action


class RandomPolicy:
    """Samples each part of an action uniformly from its legal values."""

    def __init__(self, spec: EnvSpec) -> None:
        self._uniform, self._for_env = distribution_for(spec), values.actions_for_env(spec.action_space)

    def __call__(
        self,
        mask: Array | None,
        generator: np.random.Generator,
        space: spaces.Space,
        sample: Callable[[Box], Any],
    ) -> object:
        """`sample` draws a value for each Box in `space`."""
        uniform = self._uniform
        logits, noise = torch.zeros(1, uniform.size), torch.from_numpy(uniform.noise(generator, 1))
        with torch.no_grad():
            sampled = uniform.sample(logits, None if mask is None else torch.from_numpy(mask[None]), noise)
        sampled = map_nested(torch.Tensor.numpy, sampled)
        parts = zip(
            spaces.leaf_spaces(space), sampled if isinstance(sampled, list) else [sampled], strict=True
        )
        chosen = (sample(leaf)[None] if isinstance(leaf, Box) else value for leaf, value in parts)
        return values.one_by_one(self._for_env(spaces.tree(space, chosen)), space)[0]
