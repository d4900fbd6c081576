"""A loss, and the optimiser that descends it."""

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
from rlkit.buffers.arrays import to_host
from rlkit.capture import Captured
from rlkit.errors import UsageError, warn
from rlkit.system.resources import torch_threads

LossAndStats = tuple[Tensor, dict[str, Tensor | float]]
"""A scalar to descend, and statistics whose means reach the log."""
Loss = Callable[[Minibatch], LossAndStats]
PRIORITY = "priority"
"""The one statistic that has a value for each row: the errors that a prioritised replay goes by."""


class Objective:
    """Call `begin` once an update, and then `backward` and `step` for each minibatch."""

    def __init__(self, what: str, agent: NetworkAgent, optimizer: Optimizer) -> None:
        self.optimizer, self.captured, self._agent = optimizer, Captured(what), agent
        self._has_looked = False
        self.priority: Any = None
        """From the last `backward`, if its loss gave any."""
        self._log: list[tuple[tuple[str, ...], Any, float]] = []
        self._norms: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_call": None, "_source": None, "_minibatch": ()}

    def begin(self, loss: Loss, threads: int) -> None:
        self._loss, self._threads, self._log, self._norms = loss, threads, [], []
        self._source: Source | None = None
        self._may_capture = self._agent.captures_learning
        self.optimizer.prepare()

    def backward(self, minibatch: Sequence[Microbatch]) -> None:
        """Leave the gradient in the parameters. A minibatch in several parts gives their weighted mean."""
        self._minibatch = minibatch
        if len(minibatch) == 1:
            self._backward(minibatch[0], 1.0)
            return
        total, steps = torch.zeros_like(self.optimizer.flat_grad), sum(draw.steps for draw in minibatch)
        for draw in minibatch:
            self._backward(draw, draw.steps / steps)
            total.add_(self.optimizer.flat_grad, alpha=draw.steps / steps)
        self.optimizer.flat_grad.copy_(total)

    def step(self, lr: float) -> None:
        """Descend the gradient that the last `backward` left."""
        n_steps = sum(microbatch.steps for microbatch in self._minibatch)
        if self._agent.useful_threads > 1 and self._may_capture and not self.captured.obstacle:
            with torch_threads(1):  # or torch's threads would spin on, on the cores that the graph needs next
                norm = self.optimizer.step(lr, n_steps)
        else:
            norm = self.optimizer.step(lr, n_steps)
        if type(norm) is float and not math.isfinite(norm) and self._may_capture:
            # The step was skipped. A graph can give NaN where torch drops an infinity, so torch is asked.
            del self._log[len(self._log) - len(self._minibatch) :]
            self._may_capture, self._source = False, None
            self.backward(self._minibatch)
            norm = self.optimizer.step(lr, n_steps)
        self._norms.append(norm)

    def pooled_stat(self, name: str) -> float:
        """The mean of `last_stat` over the ranks, so that all of them decide alike by it."""
        own = [float(self.last_stat(name))] if self._minibatch else []
        return statistics.fmean(itertools.chain(*distributed.all_gather(own)))

    def last_stat(self, name: str) -> Any:
        """One of the loss's statistics in the last `backward`. On a GPU it is a tensor."""
        entries = self._log[-len(self._minibatch) :]
        if name not in entries[-1][0]:
            raise UsageError(
                f"{self.captured.what} must give the statistic {name!r}, as its base class does."
            )
        return sum(share * values[names.index(name)] for names, values, share in entries)

    def means(self) -> dict[str, float]:
        """Of the loss's statistics since `begin` or `clear_stats`. It waits for a GPU."""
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
    def download(objectives: "Iterable[Objective]", *others: Tensor) -> list[Any]:
        """Their statistics and norms, in one wait after the last step. Gives `others` as arrays."""
        far = [each for each in objectives if each._norms and isinstance(each._norms[0], Tensor)]
        logs = [torch.cat([values for _, values, _ in each._log]) for each in far]
        arrays = to_host([*logs, *(torch.stack(each._norms) for each in far), *others])
        for each, log, norms in zip(far, arrays, arrays[len(far) :], strict=False):
            rows = np.split(log, np.cumsum([len(names) for names, *_ in each._log[:-1]], dtype=int))
            each._log = [(names, row, share) for (names, _, share), row in zip(each._log, rows, strict=True)]
            each._norms = norms.tolist()
        return arrays[2 * len(far) :]

    def clear_stats(self) -> None:
        """Leave the minibatches so far out of the `means`."""
        self._log = []

    def grad_norm(self) -> dict[str, float]:
        """The mean since `begin`, before clipping."""
        return {"grad_norm": float(sum(self._norms)) / len(self._norms)} if self._norms else {}

    def _look_for_strays(self, loss: Tensor) -> None:
        """Once: weights in the loss that no optimiser of the algo's knows."""
        if self._has_looked:
            return
        self._has_looked, known = True, {*self._agent.parameters(), *self.optimizer.parameters}
        nodes, seen = [loss.grad_fn], set[Any]()
        for node in nodes:
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [before for before, _ in node.next_functions]
        if (
            strays := {
                node.variable
                for node in seen
                if isinstance(getattr(node, "variable", None), torch.nn.Parameter)
            }
            - known
        ):
            warn(
                f"{self.captured.what} uses {len(strays)} weight tensors outside the agent, which get no "
                "gradient. Make them part of the agent, add them in optimizer=, or freeze them."
            )

    def _backward(self, draw: Microbatch, share: float) -> None:
        if draw.source is not self._source:
            self._source = draw.source
            self._call = self.captured.prepare(
                _evaluated,
                self._loss,
                self._look_for_strays,
                draw.source,
                device=self._agent.device,
                enabled=self._may_capture,
                parameters=self.optimizer.parameters,
                threads=self._threads,
            )
        names, values, self.priority = self._call(*draw.arrays)
        self._log.append((names, values.clone() if isinstance(values, Tensor) else values.copy(), share))


def _evaluated(
    loss: Loss, inspect: Callable[[Tensor], None], source: Source, *tensors: Tensor
) -> tuple[Tensor, Any]:
    """With the statistics in one tensor, so that keeping them is one copy."""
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
