"""A batch as minibatches, for algorithms that learn from it directly."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import distributed
from rlkit.agents import NetworkAgent
from rlkit.agents.probes import bytes_per_sample
from rlkit.algos import memory
from rlkit.algos.minibatch import Microbatch, Minibatch, Source
from rlkit.algos.normalization import observe
from rlkit.buffers import Array, Batch, Tree, leaves, require_memory, to_device
from rlkit.buffers.arrays import Moments, Values, flat, namespace, placed_like, true_places
from rlkit.capture import Captured, uploaded
from rlkit.seeding import TensorGenerator
from rlkit.system.resources import usable_cores

_LAYOUT = {"rows": 0, "weight": 1}
# Rows are scored a minibatch at a time, or as many as have this much in activations, to save calls.
_SCORED_BYTES = 2**22


class Rollout:
    """Holds one batch at a time on the agent's device. Row t of env b is number t * B + b.

    A recurrent agent's minibatch is as many whole columns as fit in `minibatch_size`, and at least one.
    """

    def __init__(self, agent: NetworkAgent, minibatch_size: int) -> None:
        self._agent, self._wanted = agent, minibatch_size
        self.captured = Captured("Scoring a batch")
        self._kept: dict[str, tuple[Tensor, Any]] = {}
        """Each field's tensor, and on the CPU the same as an array."""
        self._cores = usable_cores()
        self._sized_for: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}  # a copy's arrays would no longer share their tensors' memory

    def load(self, batch: Batch) -> None:
        """Whatever it gives from here on is arrays or tensors, as the batch's fields are."""
        agent, (self._horizon, self._n_envs) = self._agent, batch.valid.shape
        self._batch, self._device = batch, agent.device
        if self._sized_for != (key := (batch.valid.shape, batch.valid.device, self._device)):
            self._choose_sizes()
            self._sized_for = key
        # Sequences are cut up on the host.
        self._history = replace(batch, observation=None, mask=None).numpy() if agent.state_size else batch
        xp, is_valid = namespace(batch.valid), flat(batch.valid)
        self._valid = true_places(is_valid, batch.steps)
        # Only the values of the other rows are used, so any action that is in the space will do for them.
        is_valid = xp.concatenate([is_valid, xp.zeros_like(batch.valid[0])])
        sources = xp.where(is_valid, self._every_row, self._valid[:1])
        action = [self._place(f"action {i}", flat(x)[sources]) for i, x in enumerate(leaves(batch.action))]
        observation = [
            self._borrow(f"observation {i}", flat(x)) for i, x in enumerate(leaves(batch.observation))
        ]
        mask = None if batch.mask is None else self._borrow("mask", flat(batch.mask))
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

    def add(self, **columns: Any) -> None:
        """Further fields for the minibatches, each [T, B, ...]."""
        self._columns = self._columns | {
            name: self._place(name, flat(array)) for name, array in columns.items()
        }
        self._source = Source(_LAYOUT, self._columns)

    def valid_steps(self, values: Values) -> Values:
        """From [T or T + 1, B, ...], the N rows that are valid. It does not wait for a GPU."""
        return flat(values)[self._valid]

    def moments(self, values: Values) -> Moments:
        """Of `values` [T, B] at the valid steps of all ranks."""
        return Moments.joined(distributed.all_gather(Moments.of(self.valid_steps(values))))

    def has_any(self, values: Values) -> Any:
        """Whether any of `values` [T, B] is not 0, at a valid step of any rank. On a GPU it is a tensor."""
        return sum(distributed.all_gather(self.valid_steps(values).any())) > 0

    def map(self, function: Callable[[Minibatch], Any]) -> list[Any]:
        """The tensors [N, ...] that `function` gives with no gradient, for all rows: [T + 1, B, ...].

        Its minibatches have `observation`, `mask`, `action` and `past`.
        """
        agent, xp, parts = self._agent, namespace(self._every_row), []
        prepare = partial(self.captured.prepare, _applied, function, device=self._device, as_arrays=xp is np)
        if agent.state_size:
            for columns in _parts(np.arange(self._n_envs), self._at_once):
                rows, past = self._along(columns, self._horizon + 1)
                call = prepare(Source(_LAYOUT, self._inputs, past), enabled=False)
                parts.append([each.reshape(-1, len(columns), *each.shape[1:]) for each in call(rows)])
            return [xp.concatenate(each, 1) for each in zip(*parts, strict=True)]
        call = prepare(
            Source(_LAYOUT, self._inputs),
            enabled=agent.captures_learning,
            threads=self._agent.settings.threads or self._batch.free_cores or self._cores,
        )
        parts = [[xp.asarray(each, copy=True) for each in call(rows)] for rows in self._scored_parts]
        joined = (xp.concatenate(each)[: len(self._every_row)] for each in zip(*parts, strict=True))
        return [each.reshape(-1, self._n_envs, *each.shape[1:]) for each in joined]

    def minibatches(self, generator: np.random.Generator) -> list[list[Microbatch]]:
        """Each valid row once, in near-equal minibatches. One that is too large to take at once has parts."""
        is_recurrent = bool(self._agent.state_size)
        items = np.flatnonzero(self._history.valid.any(0)) if is_recurrent else self._valid
        draw = self._draw_columns if is_recurrent else self._draw_rows
        shuffler: Any = TensorGenerator(generator, items.device) if isinstance(items, Tensor) else generator
        shuffled = _parts(shuffler.permutation(items), self._size)
        minibatches = [[draw(part) for part in _parts(picked, self._at_once)] for picked in shuffled]
        # All ranks take each gradient step together, so one with fewer valid steps adds empty minibatches.
        return minibatches + [[]] * (max(distributed.all_gather(len(minibatches))) - len(minibatches))

    def tensors(self, draws: list[Microbatch]) -> Iterator[Minibatch]:
        """For a pass of your own over one of the `minibatches`."""
        for draw in draws:
            yield Minibatch(draw.source, uploaded(draw.arrays, self._device))

    def observe(self) -> None:
        """Add the batch to the agent's observation statistics."""
        observe(self._agent, self._batch)

    def _choose_sizes(self) -> None:
        """Of a minibatch and of its parts, in rows or for a recurrent agent in columns."""
        agent, batch, horizon = self._agent, self._batch, self._horizon
        self._kept, size = {}, horizon * self._n_envs
        self._every_row: Any = placed_like(np.arange(size + self._n_envs), batch.valid)
        if self._device.type == "cuda" and not isinstance(batch.valid, Tensor):
            needs = {"observation": sum(leaf.nbytes for leaf in leaves(batch.observation))}
            needs["mask"] = 0 if batch.mask is None else batch.mask.nbytes
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch on the GPU", needs, advice, device=self._device)
        at_once = memory.microbatch_size(agent, min(self._wanted, size), horizon if agent.state_size else 1)
        if agent.state_size:
            self._size, self._at_once = max(1, self._wanted // horizon), max(1, at_once // horizon)
        else:
            # Near-equal parts, so that no gradient step rests on a few leftovers.
            self._size = _part_size(size, self._wanted)
            self._at_once = _part_size(self._size, at_once)
            self._ones: Any = placed_like(np.ones(self._at_once, np.float32), batch.valid)
            total, count = (
                len(self._every_row),
                math.ceil(size / max(self._at_once, _SCORED_BYTES // bytes_per_sample(agent))),
            )
            scored = np.arange(count * math.ceil(total / count)) % total
            self._scored_parts = list(placed_like(scored.reshape(count, -1), batch.valid))

    def _borrow(self, name: str, values: Any) -> Tensor:
        """Without a copy, if the values are on the device already. A sampler's buffers do not move."""
        if isinstance(values, Tensor):
            return values.to(self._device)
        return (
            to_device(np.ascontiguousarray(values), self._device)
            if self._device.type == "cpu"
            else self._place(name, values)
        )

    def _place(self, name: str, values: Any) -> Tensor:
        """Each name keeps its address, so that a graph need not be bound or recorded again."""
        tensor, view = self._kept.get(name, (None, None))
        if tensor is None or tensor.shape != values.shape:
            tensor = to_device(
                values if isinstance(values, Tensor) else np.ascontiguousarray(values), self._device
            )
            tensor = tensor.clone() if tensor.is_cpu or isinstance(values, Tensor) else tensor
            self._kept[name] = tensor, tensor.numpy() if tensor.is_cpu else None
        elif isinstance(values, Tensor):
            tensor.copy_(values)
        elif view is None:
            tensor.copy_(
                to_device(np.ascontiguousarray(values), torch.device("cpu")), non_blocking=tensor.is_cuda
            )
        else:
            view[...] = values
        return tensor

    def _draw_rows(self, rows: Any) -> Microbatch:
        """Always in the same shape, so that one graph serves all."""
        size, steps = self._at_once, len(rows)
        if steps == size:
            return Microbatch(self._source, (rows, self._ones), steps)
        weight = self._ones * (size / steps)
        weight[steps:] = 0
        return Microbatch(
            self._source,
            (namespace(rows).concatenate([rows] * math.ceil(size / steps))[:size], weight),
            steps,
        )

    def _draw_columns(self, columns: Array) -> Microbatch:
        (rows, past), valid = self._along(columns, self._horizon), self._history.valid[:, columns].ravel()
        weight = (valid / valid.mean()).astype(np.float32)
        return Microbatch(self._source._replace(past=past), (rows, weight), int(valid.sum()))

    def _along(self, columns: Array, length: int) -> tuple[Array, Any]:
        batch, before = self._history, (slice(length - 1), columns)
        assert batch.state is not None
        first = batch.first[:length, columns]
        past = self._agent.past_along(batch.state[columns], first, batch.action[before], batch.reward[before])
        return (np.arange(length)[:, None] * self._n_envs + columns).ravel(), past


def _applied(function: Callable[[Minibatch], Any], source: Source, rows: Tensor) -> list[Tensor]:
    results = function(Minibatch(source, [rows]))
    return [results] if isinstance(results, Tensor) else list(results)


def _part_size(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def _parts(items: Values, most: int) -> list[Values]:
    if (total := len(items)) <= most:
        return [items]
    count = math.ceil(total / most)
    return [items[total * i // count : total * (i + 1) // count] for i in range(count)]
