"""What a runner asks of an algorithm, and the checks that all of them make."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from rlkit import checks, unused
from rlkit.agents import NetworkAgent
from rlkit.buffers import Batch
from rlkit.errors import NonFiniteError, UsageError
from rlkit.system import ranks
from rlkit.system.resources import float32_by_default, torch_threads


class Algo(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def agent(self) -> NetworkAgent: ...

    @property
    def settings(self) -> Any:
        """A dataclass of its resolved settings."""

    @property
    def updates(self) -> int:
        """The gradient steps taken so far."""

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a batch, and give figures for the log."""

    def state_dict(self) -> dict[str, Any]:
        """All that it has gathered beside the agent's weights: numbers, arrays and tensors, nested."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def checked_settings(algo: Any, agent: Any, given: dict[str, Any]) -> Any:
    """An algo's `Settings`, with a seed, if the agent is of its `Agent` class.

    With several ranks, this is also where all agents take the first one's weights.
    """
    title = type(algo).__name__
    if not isinstance(agent, algo.Agent):
        raise UsageError(
            f"{title} takes an agent made with {algo.Agent.__name__}(spec), not {type(agent).__name__}."
        )
    checks.known(f"{title} setting", given, checks.field_names(algo.Settings))
    settings = algo.Settings(**given)
    unused.refuse(settings, settings.unused())
    agent.settle()
    ranks.copy_from_first(agent)
    return replace(settings, seed=ranks.from_first(agent.seed if settings.seed is None else settings.seed))


@contextmanager
def learning(agent: NetworkAgent, batch: Batch) -> Iterator[None]:
    """Takes only the cores that sampling leaves. numpy keeps quiet, as `checked_stats` reports any NaN."""
    threads = min(agent.useful_threads, batch.free_cores or agent.useful_threads)
    with torch_threads(threads), float32_by_default(), np.errstate(all="ignore"):
        yield


def checked_stats(own: dict[str, float], steps: int) -> dict[str, float]:
    """The means over the ranks, which must be finite."""
    every = ranks.gathered(own)
    stats = {name: sum(each[name] for each in every) / len(every) for name in own}
    if broken := [name for name, value in stats.items() if not math.isfinite(value)]:
        raise NonFiniteError(
            f"NaN or infinite {', '.join(broken)} in the update after step {steps}. "
            "No such gradient has reached the weights. Check the model, the rewards' size and lr."
        )
    return stats
