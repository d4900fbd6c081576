"""Splits a batch into minibatches, for on-policy algorithms."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import distributed
from rlkit.agents import NetworkAgent
from rlkit.agents.history import past_along, past_by_seat
from rlkit.agents.probes import bytes_per_sample
from rlkit.algos import memory
from rlkit.algos.minibatch import Microbatch, Minibatch, Source
from rlkit.algos.normalization import observe
from rlkit.buffers import Array, ArrayOrTensor, Batch, Tree, leaves, require_memory, to_device
from rlkit.buffers.arrays import Moments, Values, as_float32, flat, namespace, placed_like, true_places
from rlkit.capture import Captured, uploaded
from rlkit.models import Past
from rlkit.seeding import TensorGenerator
from rlkit.system.resources import usable_cores

_LAYOUT = {"source_indices": 0, "weight": 1}
# To save calls, `map` takes as many samples as fit in this many bytes of activations, or one microbatch.
_SCORED_BYTES = 2**22


class Rollout:
    """Holds one batch at a time on the agent's device. The sample at row t of env b has index t * B + b.

    A recurrent agent's minibatch holds as many whole columns (envs) as fit in `minibatch_size`, at least one.
    """

    def __init__(self, agent: NetworkAgent, minibatch_size: int) -> None:
        self._agent, self._max_minibatch_size = agent, minibatch_size
        self.captured = Captured("Scoring a batch")
        self._buffers: dict[str, tuple[Tensor, Array | None]] = {}
        """Each field's tensor and, on the CPU, a numpy view of it."""
        self._cores = usable_cores()
        self._sized_for: tuple[object, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_buffers": {}}  # in a copy, the views would not share their tensors' memory

    def load(self, batch: Batch) -> None:
        """Loads a batch. Later results are arrays or tensors, matching the batch's fields."""
        agent, (self._horizon, self._n_envs) = self._agent, batch.valid.shape
        self._batch, self._device = batch, agent.device
        if self._sized_for != (
            key := (batch.valid.shape, batch.valid.device, self._device, agent.noise_size)
        ):
            self._choose_sizes()
            self._sized_for = key
        # Sequences are split into episodes on the host.
        self._host_batch = replace(batch, observation=None, mask=None).numpy() if agent.state_size else batch
        xp, is_valid = namespace(batch.valid), flat(batch.valid)
        self._valid_indices = true_places(is_valid, batch.steps)
        # Only the value of an invalid sample is used, so it borrows the first valid sample's action.
        is_valid = xp.concatenate([is_valid, xp.zeros_like(batch.valid[0])])
        sources = xp.where(is_valid, self._all_indices, self._valid_indices[:1])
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
        if batch.info is not None:
            self._columns["info"] = {
                key: self._place(f"info {key}", as_float32(flat(values)))
                for key, values in batch.info.items()
            }
        self.add(reward=batch.reward, terminated=batch.terminated, truncated=batch.truncated)

    def add(self, **columns: Values) -> None:
        """Adds fields to the minibatches, each [T, B, ...]."""
        self._columns = self._columns | {
            name: self._place(name, flat(array)) for name, array in columns.items()
        }
        self._source = Source(_LAYOUT, self._columns)

    def valid_steps(self, values: Values) -> Values:
        """Returns the valid steps [N, ...] of `values` [T or T + 1, B, ...], without waiting for the GPU."""
        return flat(values)[self._valid_indices]

    def moments(self, values: Values) -> Moments:
        """Returns the moments of `values` [T, B] over the valid steps of all ranks."""
        return Moments.joined(distributed.all_gather(Moments.of(self.valid_steps(values))))

    def has_any(self, values: Values) -> bool | np.bool_ | Tensor:
        """Returns whether `values` [T, B] is non-zero at any valid step of any rank. A tensor on a GPU."""
        return sum(distributed.all_gather(self.valid_steps(values).any())) > 0

    def map(self, function: Callable[[Minibatch], Tensor | Sequence[Tensor]]) -> list[Any]:
        """Applies `function` to the whole batch without gradients. Each result is [T + 1, B, ...].

        `function` returns tensors [N, ...]. Its minibatches have `observation`, `mask`, `action` and `past`.
        """
        agent, xp, parts = self._agent, namespace(self._all_indices), []
        prepare = partial(self.captured.prepare, _applied, function, device=self._device, as_arrays=xp is np)
        if agent.state_size:
            for columns in _split(np.arange(self._n_envs), self._microbatch_size):
                indices, past = self._sequences(columns, self._horizon + 1)
                call = prepare(Source(_LAYOUT, self._inputs, past), enabled=False)
                parts.append([each.reshape(-1, len(columns), *each.shape[1:]) for each in call(indices)])
            return [xp.concatenate(each, 1) for each in zip(*parts, strict=True)]
        call = prepare(
            Source(_LAYOUT, self._inputs),
            enabled=agent.captures_learning,
            threads=self._agent.settings.threads or self._batch.free_cores or self._cores,
        )
        parts = [[xp.asarray(each, copy=True) for each in call(indices)] for indices in self._scored_parts]
        joined = (xp.concatenate(each)[: len(self._all_indices)] for each in zip(*parts, strict=True))
        return [each.reshape(-1, self._n_envs, *each.shape[1:]) for each in joined]

    def minibatches(self, generator: np.random.Generator) -> list[list[Microbatch]]:
        """Returns one epoch of shuffled minibatches of near-equal size, for `Algo.gradient_step`.

        Each is a list of parts that fit in memory. `tensors` turns those into `Minibatch` objects.
        """
        is_recurrent = bool(self._agent.state_size)
        items = np.flatnonzero(self._host_batch.valid.any(0)) if is_recurrent else self._valid_indices
        make_microbatch = self._sequence_microbatch if is_recurrent else self._step_microbatch
        shuffler: Any = TensorGenerator(generator, items.device) if isinstance(items, Tensor) else generator
        shuffled = _split(shuffler.permutation(items), self._minibatch_size)
        minibatches = [
            [make_microbatch(part) for part in _split(picked, self._microbatch_size)] for picked in shuffled
        ]
        # All ranks take each gradient step together, so one with fewer valid steps adds empty minibatches.
        return minibatches + [[]] * (max(distributed.all_gather(len(minibatches))) - len(minibatches))

    def tensors(self, microbatches: list[Microbatch]) -> Iterator[Minibatch]:
        """Yields each microbatch of a minibatch as tensors, for a forward pass of your own."""
        for microbatch in microbatches:
            yield Minibatch(microbatch.source, uploaded(microbatch.arrays, self._device))

    def observe(self) -> None:
        """Adds the batch to the agent's observation statistics."""
        observe(self._agent, self._batch)

    def _choose_sizes(self) -> None:
        """Chooses the minibatch and microbatch sizes, in samples, or in columns for a recurrent agent."""
        agent, batch, horizon = self._agent, self._batch, self._horizon
        self._buffers, size = {}, horizon * self._n_envs
        self._all_indices = placed_like(np.arange(size + self._n_envs), batch.valid)
        if self._device.type == "cuda" and not isinstance(batch.valid, Tensor):
            needs = {"observation": sum(leaf.nbytes for leaf in leaves(batch.observation))}
            needs["mask"] = 0 if batch.mask is None else batch.mask.nbytes
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch on the GPU", needs, advice, device=self._device)
        microbatch_size = memory.microbatch_size(
            agent, min(self._max_minibatch_size, size), horizon if agent.state_size else 1
        )
        if agent.state_size:
            self._minibatch_size, self._microbatch_size = (
                max(1, self._max_minibatch_size // horizon),
                max(1, microbatch_size // horizon),
            )
        else:
            # The sizes are near-equal, so that no gradient step uses only a few leftover samples.
            self._minibatch_size = _part_size(size, self._max_minibatch_size)
            self._microbatch_size = _part_size(self._minibatch_size, microbatch_size)
            self._ones = placed_like(np.ones(self._microbatch_size, np.float32), batch.valid)
            total, count = (
                len(self._all_indices),
                math.ceil(size / max(self._microbatch_size, _SCORED_BYTES // bytes_per_sample(agent))),
            )
            scored = np.arange(count * math.ceil(total / count)) % total
            self._scored_parts = list(placed_like(scored.reshape(count, -1), batch.valid))

    def _borrow(self, name: str, values: ArrayOrTensor) -> Tensor:
        """Like `_place`, but copies nothing that is already on the device. Sampler buffers do not move."""
        if isinstance(values, Tensor):
            return values.to(self._device)
        return (
            to_device(np.ascontiguousarray(values), self._device)
            if self._device.type == "cpu"
            else self._place(name, values)
        )

    def _place(self, name: str, values: ArrayOrTensor) -> Tensor:
        """Copies `values` into a tensor that is reused, so a graph need not be bound or recorded again."""
        tensor, view = self._buffers.get(name, (None, None))
        if tensor is None or tensor.shape != values.shape:
            tensor = to_device(
                values if isinstance(values, Tensor) else np.ascontiguousarray(values), self._device
            )
            tensor = tensor.clone() if tensor.is_cpu or isinstance(values, Tensor) else tensor
            self._buffers[name] = tensor, tensor.numpy() if tensor.is_cpu else None
        elif isinstance(values, Tensor):
            tensor.copy_(values)
        elif view is None:
            tensor.copy_(
                to_device(np.ascontiguousarray(values), torch.device("cpu")), non_blocking=tensor.is_cuda
            )
        else:
            view[...] = values
        return tensor

    def _step_microbatch(self, indices: Array) -> Microbatch:
        """Pads every microbatch to the same size, so that one graph serves them all."""
        size, steps = self._microbatch_size, len(indices)
        if steps == size:
            return Microbatch(self._source, (indices, self._ones), steps)
        weight = self._ones * (size / steps)
        weight[steps:] = 0
        return Microbatch(
            self._source,
            (namespace(indices).concatenate([indices] * math.ceil(size / steps))[:size], weight),
            steps,
        )

    def _sequence_microbatch(self, columns: Array) -> Microbatch:
        (indices, past), valid = (
            self._sequences(columns, self._horizon),
            self._host_batch.valid[:, columns].ravel(),
        )
        weight = (valid / valid.mean()).astype(np.float32)
        return Microbatch(self._source._replace(past=past), (indices, weight), int(valid.sum()))

    def _sequences(self, columns: Array, length: int) -> tuple[Array, Past]:
        """Returns the flat indices of the first `length` rows of these columns, and their `Past`."""
        batch, before = self._host_batch, (slice(length - 1), columns)
        assert batch.state is not None
        first = batch.first[:length, columns]
        state, earlier = batch.state[columns], (batch.action[before], batch.reward[before])
        if batch.seat is None:
            past = past_along(self._agent, state, first, *earlier)
        else:
            seat = batch.seat[np.arange(length).clip(max=self._horizon - 1)][:, columns]
            past = past_by_seat(self._agent, state, seat, first, *earlier)
        return (np.arange(length)[:, None] * self._n_envs + columns).ravel(), past


def _applied(
    function: Callable[[Minibatch], Tensor | Sequence[Tensor]], source: Source, indices: Tensor
) -> list[Tensor]:
    results = function(Minibatch(source, [indices]))
    return [results] if isinstance(results, Tensor) else list(results)


def _part_size(total: int, max_size: int) -> int:
    return math.ceil(total / math.ceil(total / max_size))


def _split(items: Values, max_size: int) -> list[Values]:
    if (total := len(items)) <= max_size:
        return [items]
    count = math.ceil(total / max_size)
    return [items[total * i // count : total * (i + 1) // count] for i in range(count)]
