"""From an action space to its distribution, and from its masks to the legal candidates."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlkit.adapters import EnvSpec, spaces
from rlkit.adapters.mask_forms import part_sizes
from rlkit.adapters.masks import mask_shapes, mask_spans
from rlkit.buffers import Tree
from rlkit.buffers.tree import named_leaves
from rlkit.distributions import Beta, Categorical, Distribution, Gaussian, Mixed, SquashedGaussian
from rlkit.errors import UsageError


def distribution_for(spec: EnvSpec, kind: str = "gaussian", log_std: float = 0.0) -> Distribution:
    def over(low: Any, high: Any) -> Distribution:
        if kind == "beta":
            return Beta(low, high)
        return (Gaussian if kind == "gaussian" else SquashedGaussian)(low, high, log_std)

    # A Gaussian needs no bounds, and its outputs are in the units of the space that the env declares.
    space = spec.action_space if kind == "gaussian" else spec.bounded_action_space
    if isinstance(space, Box):
        return over(space.low, space.high)
    choices, boxes = spaces.choices(space), spaces.boxes(space)
    discrete = Categorical(*choices, spec.mask_given) if choices else None
    if discrete and spaces.children(space) is None:
        return discrete
    bounds = ([np.ravel(getattr(box, name)) for box in boxes] for name in ("low", "high"))
    layout = [(leaf.shape or (), isinstance(leaf, Box)) for leaf in spaces.leaf_spaces(space)]
    return Mixed(discrete, over(*map(np.concatenate, bounds)) if boxes else None, layout)


class CandidateSet:
    """The observation's leaf that lists the candidates, and the Discrete action that picks one."""

    def __init__(self, spec: EnvSpec, name: str) -> None:
        observed = _by_name(spec.observation_space, "observation")
        lists = [key for key, leaf in observed.items() if isinstance(leaf, Box) and len(leaf.shape) == 2]
        if name not in lists:
            raise UsageError(
                f"candidates must name a Box of shape (candidates, features) in the observation, not "
                f"{name!r}. There is {', '.join(lists) or 'none'}."
            )
        self.leaf, count = list(observed).index(name), observed[name].shape[0]
        actions = _by_name(spec.action_space, "action")
        fitting = [key for key, leaf in actions.items() if isinstance(leaf, Discrete) and leaf.n == count]
        if len(fitting) != 1 and name not in fitting:
            raise UsageError(
                f"{count} candidates need one Discrete({count}) in the action, or else one with the key "
                f"{name!r}, but the action is {spec.action_space}."
            )
        position = list(actions).index(name if name in fitting else fitting[0])
        before = [size for leaf in list(actions.values())[:position] for size in part_sizes(leaf)]
        self.logits = range(sum(before), sum(before) + count)
        shapes, self._part = mask_shapes(spec.action_space, spec.mask_source), len(before)
        self._tables = [(slice(*span), shape) for span, shape in zip(mask_spans(shapes), shapes, strict=True)]
        self._given = spec.mask_given

    def legal(self, mask: Any) -> Any:
        """[N, candidates], array or tensor. Under a conditional mask, those that a legal choice allows."""
        return None if mask is None else self._possible(mask, self._part)

    def _possible(self, mask: Any, part: int) -> Any:
        span, shape = self._tables[part]
        table = mask[:, span].reshape(-1, *shape)
        for parent in self._given[part] if self._given else ():
            allowed = self._possible(mask, parent)
            table = (table & allowed.reshape(*allowed.shape, *[1] * (table.ndim - 2))).any(1)
        return table


def _by_name(space: Any, whole: str) -> dict[str, Any]:
    tree = spaces.tree(space, spaces.leaf_spaces(space))
    return dict(named_leaves(tree, "" if isinstance(tree, Tree) else whole))
