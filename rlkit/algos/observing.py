"""Keeping an agent's normalisers up with the batches."""

import itertools
from typing import Any

from rlkit.agents import NetworkAgent
from rlkit.buffers import Batch, leaves
from rlkit.errors import warn
from rlkit.system import ranks
from rlkit.system.arrays import flat, true_places
from rlkit.system.moments import Moments


def prepare(agent: NetworkAgent, normalizes: bool) -> None:
    """Raw values may be of any size, so an untrained agent first acts on zeros.

    Trained weights go on getting their inputs as they have had them.
    """
    for normalizer in agent.normalizers() if agent.is_untrained else ():
        normalizer.reset(normalizes)
    if normalizes and agent.takes_raw_values:
        warn("These weights were trained on raw observations, and so go on getting them.")


def begin(agent: NetworkAgent, batch: Batch) -> None:
    """Before the first gradient step. With its first weights, the agent would have acted much the same."""
    if any(normalizer.is_blank for normalizer in agent.normalizers()):
        observe(agent, batch)
        forget(agent)  # the batch is counted later, as any other is


def forget(agent: NetworkAgent) -> None:
    for normalizer in agent.normalizers():
        normalizer.forget()


def observe(agent: NetworkAgent, batch: Batch) -> None:
    """Add the valid rows, and those of other ranks, to the statistics of all that the agent takes in."""
    rows = true_places(flat(batch.valid), batch.steps)
    mask = None if batch.mask is None else flat(batch.mask)
    agent.observe([flat(leaf) for leaf in leaves(batch.observation)], rows, mask)
    observe_previous(agent, [flat(leaf) for leaf in leaves(batch.action)], flat(batch.reward), rows)


def observe_previous(agent: NetworkAgent, action: list[Any], reward: Any, rows: Any) -> None:
    """For a memory that is fed the previous action or reward."""
    if agent.state_size and (normalizer := (previous := agent.memory.previous).normalizer):
        values = previous.real_values([leaf[rows] for leaf in action], reward[rows])
        normalizer.observe(itertools.chain(*ranks.gathered([Moments.of(values)] if len(rows) else [])))
