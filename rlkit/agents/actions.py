"""Builds the distribution for an action space, and finds the legal candidates in its masks."""

import copy
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlkit.adapters import EnvSpec, spaces
from rlkit.adapters.mask_forms import part_sizes
from rlkit.adapters.masks import mask_shapes, mask_spans
from rlkit.adapters.padded_spaces import PaddedEdges, PaddedSet
from rlkit.adapters.sizes import Pick
from rlkit.adapters.spaces import leaves_by_path
from rlkit.buffers import Array, ArrayOrTensor, Tree
from rlkit.buffers.tree import named_leaves
from rlkit.distributions import Beta, Categorical, Distribution, Gaussian, Mixed, SquashedGaussian
from rlkit.errors import UsageError


def distribution_for(spec: EnvSpec, kind: str = "gaussian", log_std: float = 0.0) -> Distribution:
    def box_distribution(low: Array, high: Array) -> Distribution:
        if kind == "beta":
            return Beta(low, high)
        return (Gaussian if kind == "gaussian" else SquashedGaussian)(low, high, log_std)

    # A Gaussian needs no bounds, and its outputs are in the units of the space that the env declares.
    space = spec.action_space if kind == "gaussian" else spec.bounded_action_space
    if isinstance(space, Box):
        return box_distribution(space.low, space.high)
    choices, boxes = spaces.choices(space), spaces.boxes(space)
    discrete = Categorical(*choices, spec.mask_given) if choices else None
    if discrete and spaces.children(space) is None:
        return discrete
    bounds = ([np.ravel(getattr(box, name)) for box in boxes] for name in ("low", "high"))
    layout = [(leaf.shape or (), isinstance(leaf, Box)) for leaf in spaces.leaf_spaces(space)]
    return Mixed(discrete, box_distribution(*map(np.concatenate, bounds)) if boxes else None, layout)


class CandidateSet:
    """Links the observation leaf that lists the candidates to the Discrete action that picks one."""

    def __init__(self, spec: EnvSpec, name: str) -> None:
        # A game's state comes after the observation's leaves, and is no part of their names.
        observed = _by_name(spec.without_state().observation_space, "observation")
        lists = [
            key
            for key, leaf in observed.items()
            if isinstance(leaf, Box) and len(leaf.shape) == 2 and not isinstance(leaf, PaddedEdges)
        ]
        # A graph's name stands for its nodes.
        nodes = "nodes" if name == "observation" else f"{name}.nodes"
        picked = nodes if name not in lists and nodes in lists else name
        if picked not in lists:
            raise UsageError(
                "candidates must name a Box of shape (candidates, features), a Sequence or a Graph in the "
                f"observation, not {name!r}. There is {', '.join(lists) or 'none'}."
            )
        self.leaf, count = list(observed).index(picked), observed[picked].shape[0]
        actions = _by_name(spec.action_space, "action")
        matching = [key for key, leaf in actions.items() if isinstance(leaf, Discrete) and leaf.n == count]
        if len(matching) != 1 and name not in matching:
            fix = f" Set max_items to the action's size, or among several sets to {name}=SIZE."
            fix *= isinstance(observed[picked], PaddedSet)
            raise UsageError(
                f"{count} candidates need one Discrete({count}) in the action, or else one with the key "
                f"{name!r}, but the action is {spec.action_space}.{fix}"
            )
        position = list(actions).index(name if name in matching else matching[0])
        paths = (list(dict(leaves_by_path(space))) for space in (spec.observation_space, spec.action_space))
        self.pick = Pick(next(paths)[self.leaf], next(paths)[position])
        self._position = position
        self._find_logits(spec)

    def for_spec(self, spec: EnvSpec) -> "CandidateSet":
        """Returns the same link in a spec that has another number of candidates."""
        resized = copy.copy(self)
        resized._find_logits(spec)
        return resized

    def _find_logits(self, spec: EnvSpec) -> None:
        *earlier, picking = list(spaces.leaf_spaces(spec.action_space))[: self._position + 1]
        (count,) = part_sizes(picking)
        earlier_sizes = [size for leaf in earlier for size in part_sizes(leaf)]
        self.logits = range(sum(earlier_sizes), sum(earlier_sizes) + count)
        shapes, self._part = mask_shapes(spec.action_space, spec.mask_source), len(earlier_sizes)
        self._tables = [(slice(*span), shape) for span, shape in zip(mask_spans(shapes), shapes, strict=True)]
        self._given = spec.mask_given

    def legal(self, mask: ArrayOrTensor | None) -> Any:
        """Returns the legal candidates [N, candidates], or None without a mask.

        With a conditional mask, a candidate is legal if some legal choice of its parent parts allows it.
        """
        return mask if mask is None or len(self._tables) == 1 else self._possible(mask, self._part)

    def _possible(self, mask: Any, part: int) -> Any:
        span, shape = self._tables[part]
        table = mask[:, span].reshape(-1, *shape)
        for parent in self._given[part] if self._given else ():
            allowed = self._possible(mask, parent)
            table = (table & allowed.reshape(*allowed.shape, *[1] * (table.ndim - 2))).any(1)
        return table


def _by_name(space: spaces.Space, root_name: str) -> dict[str, Any]:
    tree = spaces.tree(space, spaces.leaf_spaces(space))
    return dict(named_leaves(tree, "" if isinstance(tree, Tree) else root_name))
