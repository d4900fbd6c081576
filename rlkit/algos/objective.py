"""A loss together with its optimiser and its statistics."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import distributed
from rlkit.agents import NetworkAgent
from rlkit.algos.minibatch import Microbatch, Minibatch, Source
from rlkit.algos.optimizer import Optimizer
from rlkit.buffers import Array, ArrayOrTensor
from rlkit.buffers.arrays import to_host
from rlkit.capture import Captured
from rlkit.errors import UsageError, warn
from rlkit.system.resources import torch_threads

LossAndStats = tuple[Tensor, dict[str, Tensor | float]]
"""The scalar to minimise, and statistics whose means are logged."""
Loss = Callable[[Minibatch], LossAndStats]
PRIORITY = "priority"
"""The key of the only per-sample statistic: the errors that set a prioritised replay's priorities."""


class Objective:
    """Minimises one loss. Call `begin` once per update, then `backward` and `step` for each minibatch."""

    def __init__(self, what: str, agent: NetworkAgent, optimizer: Optimizer) -> None:
        self.optimizer, self.captured, self._agent = optimizer, Captured(what), agent
        self._has_checked_weights = False
        self.priority: ArrayOrTensor | None = None
        """The per-sample errors from the last `backward`, if the loss returned any."""
        self._log: list[tuple[tuple[str, ...], Any, float]] = []
        """For each microbatch: the statistics' names, their values, and its share of the minibatch."""
        self._norms: list[Any] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_call": None, "_source": None, "_minibatch": ()}

    def begin(self, loss: Loss, threads: int) -> None:
        self._loss, self._threads, self._log, self._norms = loss, threads, [], []
        self._source: Source | None = None
        self._may_capture = self._agent.captures_learning
        self.optimizer.prepare()

    def backward(self, minibatch: Sequence[Microbatch]) -> None:
        """Computes the gradient into the parameters' `grad`, as a weighted mean over the microbatches."""
        self._minibatch = minibatch
        if len(minibatch) == 1:
            self._backward(minibatch[0], 1.0)
            return
        total = torch.zeros_like(self.optimizer.flat_grad)
        steps = sum(microbatch.steps for microbatch in minibatch)
        for microbatch in minibatch:
            self._backward(microbatch, microbatch.steps / steps)
            total.add_(self.optimizer.flat_grad, alpha=microbatch.steps / steps)
        self.optimizer.flat_grad.copy_(total)

    def step(self, lr: float) -> None:
        """Takes an optimiser step with the gradient from the last `backward`."""
        n_steps = sum(microbatch.steps for microbatch in self._minibatch)
        if self._agent.useful_threads > 1 and self._may_capture and not self.captured.obstacle:
            # Idle torch threads keep spinning, and would occupy the cores that the graph needs next.
            with torch_threads(1):
                norm = self.optimizer.step(lr, n_steps)
        else:
            norm = self.optimizer.step(lr, n_steps)
        if type(norm) is float and not math.isfinite(norm) and self._may_capture:
            # The step was skipped. A graph can produce NaN where torch drops an infinity, so retry eagerly.
            del self._log[len(self._log) - len(self._minibatch) :]
            self._may_capture, self._source = False, None
            self.backward(self._minibatch)
            norm = self.optimizer.step(lr, n_steps)
        self._norms.append(norm)

    def pooled_stat(self, name: str) -> float:
        """Returns the mean of `last_stat` over the ranks, so that all ranks make the same decision."""
        local = [float(self.last_stat(name))] if self._minibatch else []
        return statistics.fmean(itertools.chain(*distributed.all_gather(local)))

    def last_stat(self, name: str) -> Any:
        """Returns one statistic of the last `backward`. On a GPU it is a tensor."""
        entries = self._log[-len(self._minibatch) :]
        if name not in entries[-1][0]:
            raise UsageError(
                f"{self.captured.what} must give the statistic {name!r}, as its base class does."
            )
        return sum(share * values[names.index(name)] for names, values, share in entries)

    def means(self) -> dict[str, float]:
        """Returns the mean of each statistic since `begin` or `clear_stats`. Waits for the GPU."""
        groups, sums, weights = (
            defaultdict(list),
            defaultdict[str, float](float),
            defaultdict[str, float](float),
        )
        for names, values, share in self._log:
            groups[names].append((values, share))
        for names, entries in groups.items():
            values, shares = zip(*entries, strict=True)
            table = torch.stack(values).numpy(force=True) if isinstance(values[0], Tensor) else values
            for name, total in zip(names, np.dot(shares, table).tolist(), strict=True):
                sums[name] += total
                weights[name] += sum(shares)
        return {name: total / weights[name] for name, total in sums.items()}

    @staticmethod
    def download(objectives: "Iterable[Objective]", *others: Tensor) -> list[Array]:
        """Copies the objectives' statistics and norms to the host at once. Returns `others` as arrays."""
        on_gpu = [each for each in objectives if each._norms and isinstance(each._norms[0], Tensor)]
        logs = [torch.cat([values for _, values, _ in each._log]) for each in on_gpu]
        arrays = to_host([*logs, *(torch.stack(each._norms) for each in on_gpu), *others])
        for each, log, norms in zip(on_gpu, arrays, arrays[len(on_gpu) :], strict=False):
            entries = np.split(log, np.cumsum([len(names) for names, *_ in each._log[:-1]], dtype=int))
            each._log = [
                (names, row, share) for (names, _, share), row in zip(each._log, entries, strict=True)
            ]
            each._norms = norms.tolist()
        return arrays[2 * len(on_gpu) :]

    def clear_stats(self) -> None:
        """Excludes the minibatches so far from `means`."""
        self._log = []

    def grad_norm(self) -> dict[str, float]:
        """Returns the mean gradient norm since `begin`, before clipping."""
        return {"grad_norm": float(sum(self._norms)) / len(self._norms)} if self._norms else {}

    def _check_for_stray_weights(self, loss: Tensor) -> None:
        """Warns if the loss uses weights that neither the agent nor the optimiser has. Checks only once."""
        if self._has_checked_weights:
            return
        self._has_checked_weights, known = True, {*self._agent.parameters(), *self.optimizer.parameters}
        nodes, visited = [loss.grad_fn], set[Any]()
        for node in nodes:
            if node is not None and node not in visited:
                visited.add(node)
                nodes += [parent for parent, _ in node.next_functions]
        if (
            strays := {
                node.variable
                for node in visited
                if isinstance(getattr(node, "variable", None), torch.nn.Parameter)
            }
            - known
        ):
            warn(
                f"{self.captured.what} uses {len(strays)} weight tensors outside the agent, which get no "
                "gradient. Make them part of the agent, add them in optimizer=, or freeze them."
            )

    def _backward(self, microbatch: Microbatch, share: float) -> None:
        if microbatch.source is not self._source:
            self._source = microbatch.source
            self._call = self.captured.prepare(
                _evaluate_loss,
                self._loss,
                self._check_for_stray_weights,
                microbatch.source,
                device=self._agent.device,
                enabled=self._may_capture,
                parameters=self.optimizer.parameters,
                threads=self._threads,
            )
        names, values, self.priority = self._call(*microbatch.arrays)
        self._log.append((names, values.clone() if isinstance(values, Tensor) else values.copy(), share))


def _evaluate_loss(
    loss: Loss, inspect: Callable[[Tensor], None], source: Source, *tensors: Tensor
) -> tuple[Tensor, tuple[tuple[str, ...], Tensor, Tensor | float | None]]:
    """Calls the loss, and stacks its statistics into one tensor so that storing them takes one copy."""
    result = loss(Minibatch(source, tensors))
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", None) == 0):
        raise UsageError(
            "A loss must return a scalar tensor and a dict of statistics, as in: return loss, {}"
        )
    value, stats = result
    if not torch.compiler.is_compiling():
        inspect(value)
    scalars = {name: each for name, each in stats.items() if name != PRIORITY}
    means = [
        each.detach().float() if isinstance(each, Tensor) else value.new_full((), each)
        for each in scalars.values()
    ]
    means = [each.mean() if each.ndim else each for each in means]
    return value, (tuple(scalars), torch.stack(means) if means else value.new_zeros(0), stats.get(PRIORITY))
