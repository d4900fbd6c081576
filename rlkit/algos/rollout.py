"""A batch as minibatches, for algorithms that learn from it directly."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.agents import NetworkAgent
from rlkit.algos import memory
from rlkit.algos.minibatch import Draw, Minibatch, Source
from rlkit.buffers import Array, Batch, Tree, leaves, require_memory, to_device
from rlkit.capture import Captured

_LAYOUT = {"rows": 0, "weight": 1}


class Rollout:
    """Holds one batch at a time on the agent's device. Row t of env b is number t * B + b.

    A recurrent agent's minibatch is as many whole columns as fit in `minibatch_size`, and at least one.
    """

    def __init__(self, agent: NetworkAgent, minibatch_size: int) -> None:
        self._agent, self._wanted = agent, minibatch_size
        self.captured = Captured("Scoring a batch")
        self._kept: dict[str, Tensor] = {}
        self._sized_for: tuple[Any, ...] = ()

    def load(self, batch: Batch) -> None:
        agent, (self._horizon, self._n_envs) = self._agent, batch.valid.shape
        self._batch, self._device = batch, agent.device
        if self._sized_for != (key := (batch.valid.shape, self._device)):
            self._choose_sizes()
            self._sized_for = key
        self._valid = np.flatnonzero(batch.valid)
        # Only the values of the other rows are used, so any action that is in the space will do for them.
        sources = np.full(batch.first.size, self._valid[0])
        sources[self._valid] = self._valid
        action = [self._place(f"action {i}", flat(x)[sources]) for i, x in enumerate(leaves(batch.action))]
        observation = [
            self._place(f"observation {i}", flat(x)) for i, x in enumerate(leaves(batch.observation))
        ]
        mask = None if batch.mask is None else self._place("mask", flat(batch.mask))
        self._inputs = {
            "observation": agent.nested(observation),
            "mask": mask,
            "action": action if isinstance(batch.action, Tree) else action[0],
        }
        self._columns = self._inputs | {
            "next_observation": agent.nested([leaf[self._n_envs :] for leaf in observation]),
            "next_mask": None if mask is None else mask[self._n_envs :],
        }
        self.add(reward=batch.reward, terminated=batch.terminated, truncated=batch.truncated)

    def add(self, **columns: Array) -> None:
        """Further fields for the minibatches, each [T, B, ...]."""
        self._columns = self._columns | {
            name: self._place(name, flat(array)) for name, array in columns.items()
        }
        self._source = Source(_LAYOUT, self._columns)

    def map(self, function: Callable[[Minibatch], Any]) -> list[Array]:
        """The tensors [N, ...] that `function` gives with no gradient, for all rows: [T + 1, B, ...].

        Its minibatches have `observation`, `mask`, `action` and `past`.
        """
        agent, captured = self._agent, self.captured
        total, parts = self._batch.first.size, []
        if agent.state_size:
            for columns in _parts(np.arange(self._n_envs), self._at_once):
                rows, past = self._along(columns, self._horizon + 1)
                source = Source(_LAYOUT, self._inputs, past)
                call = captured.prepare(
                    _applied, function, source, device=self._device, enabled=False, as_arrays=True
                )
                parts.append([each.reshape(-1, len(columns), *each.shape[1:]) for each in call(rows)])
            return [np.concatenate(each, 1) for each in zip(*parts, strict=True)]
        call = captured.prepare(
            _applied,
            function,
            Source(_LAYOUT, self._inputs),
            device=self._device,
            enabled=agent.captures_learning,
            as_arrays=True,
        )
        count = math.ceil(self._batch.valid.size / self._at_once)
        for rows in (np.arange(count * math.ceil(total / count)) % total).reshape(count, -1):
            parts.append([each.copy() for each in call(rows)])
        joined = (np.concatenate(each)[:total] for each in zip(*parts, strict=True))
        return [each.reshape(-1, self._n_envs, *each.shape[1:]) for each in joined]

    def minibatches(self, generator: np.random.Generator) -> list[list[Draw]]:
        """Each valid row once, in near-equal minibatches. One that is too large to take at once has parts."""
        is_recurrent = bool(self._agent.state_size)
        items = np.flatnonzero(self._batch.valid.any(0)) if is_recurrent else self._valid
        draw = self._draw_columns if is_recurrent else self._draw_rows
        shuffled = _parts(generator.permutation(items), self._size)
        return [[draw(part) for part in _parts(picked, self._at_once)] for picked in shuffled]

    def tensors(self, draws: list[Draw]) -> Iterator[Minibatch]:
        """For a pass of your own over one of the `minibatches`."""
        for draw in draws:
            yield Minibatch(draw.source, [to_device(array, self._device) for array in draw.arrays])

    def observe(self) -> None:
        """Add the batch to the agent's observation statistics."""
        batch = self._batch
        mask = None if batch.mask is None else flat(batch.mask)
        self._agent.observe([flat(leaf) for leaf in leaves(batch.observation)], self._valid, mask)

    def _choose_sizes(self) -> None:
        """Of a minibatch and of its parts, in rows or for a recurrent agent in columns."""
        agent, batch, horizon = self._agent, self._batch, self._horizon
        if self._device.type == "cuda":
            self._kept = {}
            needs = {"observation": sum(leaf.nbytes for leaf in leaves(batch.observation))}
            needs["mask"] = 0 if batch.mask is None else batch.mask.nbytes
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch on the GPU", needs, advice, device=self._device)
        at_once = memory.rows_at_once(
            agent, min(self._wanted, batch.valid.size), horizon if agent.state_size else 1
        )
        if agent.state_size:
            self._size, self._at_once = max(1, self._wanted // horizon), max(1, at_once // horizon)
        else:
            # Near-equal parts, so that no gradient step rests on a few leftovers.
            self._size = _part_size(batch.valid.size, self._wanted)
            self._at_once = _part_size(self._size, at_once)
            self._ones = np.ones(self._at_once, np.float32)

    def _place(self, name: str, array: Array) -> Tensor:
        """On the CPU it copies nothing. On a GPU each name keeps its address, as a CUDA graph needs."""
        if self._device.type != "cuda":
            return to_device(np.ascontiguousarray(array), self._device)
        if name not in self._kept or self._kept[name].shape != array.shape:
            self._kept[name] = to_device(np.ascontiguousarray(array), self._device)
            return self._kept[name]
        return self._kept[name].copy_(to_device(array, torch.device("cpu")), non_blocking=True)

    def _draw_rows(self, rows: Array) -> Draw:
        """Always in the same shape, so that one graph serves all."""
        size, steps = self._at_once, len(rows)
        if steps == size:
            return Draw(self._source, (rows, self._ones), steps)
        weight = np.zeros(size, np.float32)
        weight[:steps] = size / steps
        return Draw(self._source, (rows.take(np.arange(size), mode="wrap"), weight), steps)

    def _draw_columns(self, columns: Array) -> Draw:
        (rows, past), valid = self._along(columns, self._horizon), self._batch.valid[:, columns].ravel()
        weight = (valid / valid.mean()).astype(np.float32)
        return Draw(self._source._replace(past=past), (rows, weight), int(valid.sum()))

    def _along(self, columns: Array, length: int) -> tuple[Array, Any]:
        batch, before = self._batch, (slice(length - 1), columns)
        assert batch.state is not None
        first = batch.first[:length, columns]
        past = self._agent.past_along(batch.state[columns], first, batch.action[before], batch.reward[before])
        return (np.arange(length)[:, None] * self._n_envs + columns).ravel(), past


def flat(array: Array) -> Array:
    """[T, B, ...] as [T * B, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _applied(function: Callable[[Minibatch], Any], source: Source, rows: Tensor) -> list[Tensor]:
    results = function(Minibatch(source, [rows]))
    return [results] if isinstance(results, Tensor) else list(results)


def _part_size(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def _parts(items: Array, most: int) -> list[Array]:
    if (total := len(items)) <= most:
        return [items]
    count = math.ceil(total / most)
    return [items[total * i // count : total * (i + 1) // count] for i in range(count)]
