"""Checks the inputs of a policy's batched methods, and cuts them into chunks that bound the memory used."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Tuple
from torch import Tensor, nn

from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.conversion import as_numbers, entries_of, with_shape
from rlkit.adapters.mask_forms import part_sizes
from rlkit.agents import Agent, NetworkAgent
from rlkit.agents.probes import blank_observation
from rlkit.buffers import Array, Tree, leaves
from rlkit.errors import UsageError
from rlkit.evaluation.batch_masks import BatchMaskReader, map_parts
from rlkit.models.sets import HEAD_SIZE

# A chunk has at most this many rows, and about this many activations.
_MAX_ROWS, _MAX_ACTIVATIONS = 4096, 2**25
# About as many activations as an encoder of images, grids or candidates makes from one input value.
_ACTIVATIONS_PER_INPUT = 32


class Chunk(NamedTuple):
    observation: list[Array]
    """The leaves, each [rows, ...]."""
    mask: Array | None
    state: Array | None


class BatchReader:
    """Reads batches of the observations of `spec`. It never changes, so threads may share it."""

    def __init__(self, agent: Agent, spec: EnvSpec) -> None:
        self._spec, self._space, self._state_size = spec, spec.observation_space, agent.state_size
        self._takes_reward = getattr(agent.settings, "previous_reward", False)
        self._masks = BatchMaskReader(spec) if spaces.choices(spec.action_space) else None
        n_inputs = sum(math.prod(leaf.shape or ()) for leaf in spaces.leaf_spaces(self._space))
        widths = sum(layer.out_features for layer in agent.modules() if isinstance(layer, nn.Linear))
        per_row = _ACTIVATIONS_PER_INPUT * n_inputs + widths + spec.mask_size + agent.state_size
        if sizes := agent.sizes().current if isinstance(agent, NetworkAgent) else ():
            # Each item is embedded, and in attention each head scores every pair of items.
            width, has_attention = agent.settings.embedding_size, bool(agent.settings.attention)
            per_row += sum(n * width * (4 + has_attention * n // HEAD_SIZE) for n in sizes)
        self._max_rows = max(1, min(_MAX_ROWS, _MAX_ACTIVATIONS // per_row))

    def read(
        self, observations: object, mask: object, state: object, reward: object
    ) -> tuple[int, Iterator[Chunk]]:
        """Returns N and the chunks. An empty batch has one blank row, which gives the outputs' shapes."""
        sizes: dict[str, int] = {}
        batch = _arranged(observations, self._space, "observations", sizes)
        masks = self._arranged_masks(observations, mask, sizes)
        if len(set(sizes.values())) > 1:
            counts = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise UsageError(f"Every input needs one row for each observation, but {counts}.")
        n = next(iter(sizes.values()))
        states, rewards = self._checked_state(state, reward, n)

        def chunks() -> Iterator[Chunk]:
            for start in range(0, n, self._max_rows):
                rows = range(start, min(n, start + self._max_rows))
                own_state = None if states is None else states[start : rows.stop].astype(np.float32)
                if own_state is not None and rewards is not None:
                    own_state[:, -1] = rewards[start : rows.stop]
                observation = self._observation(batch, rows)
                legal = self._masks.read(masks, rows) if self._masks and masks is not None else None
                yield Chunk(observation, legal, own_state)

        return n, chunks() if n else iter([self._blank()])

    def _arranged_masks(self, observations: object, mask: object, sizes: dict[str, int]) -> object:
        source, space = self._spec.mask_source, self._spec.action_space
        if mask is None and source and source.place == "observation":
            if isinstance(observations, Mapping | Tree):
                mask = dict(observations.items()).get(source.key)
            else:
                singles = _sequence(observations, "observations")
                mask = [one.get(source.key) if isinstance(one, Mapping) else None for one in singles]
                mask = mask if not mask or mask[0] is not None else None
        if mask is None:
            if source:
                raise UsageError(f"This policy was trained with masks. Pass mask=, with each row's {source}.")
            return None
        if self._masks is None:
            raise UsageError(f"Masks do not apply to {space}.")
        if isinstance(mask, tuple) and spaces.children(space) is None and len(part_sizes(space)) == 1:
            mask = list(mask)  # an action without parts, so these are rows

        def counted(part: object) -> object:
            rows = _sequence(part, "mask")
            sizes["mask" if sizes.get("mask", len(rows)) == len(rows) else "another part of mask"] = len(rows)
            return rows

        masks = map_parts(counted, mask)
        if "mask" not in sizes:
            raise UsageError(f"mask needs one row for each observation, but is {mask!r}.")
        return masks

    def _checked_state(self, state: object, reward: object, n: int) -> tuple[Array | None, Array | None]:
        if state is None and self._state_size:
            raise UsageError(
                "This policy is recurrent. Pass state=, from policy.initial_state(n) at first, and then the "
                "state that act_batch returned."
            )
        if state is not None and not self._state_size:
            raise UsageError("This policy is not recurrent. Leave out state=.")
        if reward is None and self._takes_reward:
            raise UsageError(
                "This policy was trained on the previous reward. Pass reward=, with 0 at an episode's start."
            )
        if reward is not None and not self._takes_reward:
            raise UsageError("This policy was not trained on the previous reward. Leave out reward=.")
        return _finite(state, "state", (n, self._state_size)), _finite(reward, "reward", (n,))

    def _observation(self, batch: object, rows: range) -> list[Array]:
        read_all = values.observation_reader(self._space, batch=(len(rows),))
        with suppress(UsageError, LookupError, TypeError):
            stacked = read_all(_stacked(batch, self._space, slice(rows.start, rows.stop)))
            # Copied, because torch takes neither read-only arrays nor negative strides.
            return [np.array(leaf, order="C") for leaf in _leaves(stacked)]
        # One by one, which takes every form that `act` takes, and finds the row at fault.
        read, arrays = values.observation_reader(self._space), blank_observation(self._space, len(rows))
        for i, row in enumerate(rows):
            try:
                for array, leaf in zip(arrays, _leaves(read(_single(batch, row))), strict=True):
                    array[i] = leaf
            except UsageError as error:
                raise UsageError(f"In row {row} of the batch, {error}") from None
        return arrays

    def _blank(self) -> Chunk:
        mask = np.ones((1, self._spec.mask_size), bool) if self._spec.mask_source else None
        state = np.zeros((1, self._state_size), np.float32) if self._state_size else None
        return Chunk(blank_observation(self._space, 1), mask, state)


def _arranged(batch: Any, space: spaces.Space, name: str, sizes: dict[str, int]) -> object:
    """Returns a sequence of rows, or a dict of parts that are arranged likewise. Notes each one's length."""
    parts = spaces.children(space)
    is_tuple = isinstance(space, Tuple) and isinstance(batch, tuple)
    if parts is None or not (is_tuple or isinstance(batch, Mapping | Tree)):
        rows = _sequence(batch, name)
        sizes[name] = len(rows)
        return rows
    if is_tuple and len(batch) != len(parts):
        raise UsageError(
            f"{name} is a tuple of {len(batch)}, but its space has {len(parts)} parts. Give a tuple with a "
            "batch for each part, or a list of single observations."
        )
    given = {str(key): part for key, part in (enumerate(batch) if is_tuple else batch.items())}
    if missing := [key for key, _ in parts if str(key) not in given]:
        raise UsageError(f"{name} has no part {missing[0]!r}, which its space declares.")
    return {key: _arranged(given[str(key)], part, f"{name}[{key!r}]", sizes) for key, part in parts}


def _sequence(batch: object, name: str) -> Any:
    """Returns a list, an array or a tensor, which are not copied."""
    if (entries := batch if type(batch) is list else entries_of(batch)) is not None:
        return entries
    array = batch if isinstance(batch, Tensor) else as_numbers(batch, name)
    if not array.ndim:
        raise UsageError(f"{name} must be a batch, not {batch!r:.200}. Put a single one in a list.")
    return array


def _stacked(batch: Any, space: spaces.Space, rows: slice) -> object:
    """Returns these rows, with a sequence for each leaf."""
    if (parts := spaces.children(space)) is None:
        return batch[rows]
    if isinstance(batch, dict):
        return {key: _stacked(batch[key], part, rows) for key, part in parts}
    return {key: _stacked([one[key] for one in batch[rows]], part, slice(None)) for key, part in parts}


def _single(batch: Any, row: int) -> object:
    return {key: _single(part, row) for key, part in batch.items()} if isinstance(batch, dict) else batch[row]


def _leaves(observation: object) -> list[Array]:
    return leaves(Tree(observation) if isinstance(observation, dict) else observation)


def _finite(value: object, name: str, shape: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    try:
        array = with_shape(value, name, shape[1:], shape[:1])
    except UsageError:
        raise UsageError(f"{name} must be numbers of shape {shape}, not {value!r:.200}") from None
    is_finite = np.abs(array) <= np.float32(values.FLOAT32_MAX)
    if not is_finite.all():
        raise UsageError(f"In row {np.argwhere(~is_finite)[0, 0]}, {name} holds NaN or infinity.")
    return array
