"""Keeping an agent's normalisers up with the batches."""

import itertools

from rlkit.agents import NetworkAgent
from rlkit.buffers import Batch, leaves
from rlkit.system import ranks
from rlkit.system.arrays import flat, true_places
from rlkit.system.moments import Moments


def prepare(agent: NetworkAgent, normalizes: bool) -> None:
    """Raw values may be of any size, so an untrained agent first acts on zeros.

    Trained weights go on getting their inputs as they have had them.
    """
    for normalizer in agent.normalizers() if agent.is_untrained else ():
        normalizer.reset(normalizes)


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
    if agent.state_size and (normalizer := (previous := agent.memory.previous).normalizer):
        action = [flat(leaf)[rows] for leaf in leaves(batch.action)]
        own = [Moments.of(previous.real_values(action, flat(batch.reward)[rows]))] if len(rows) else []
        normalizer.observe(itertools.chain(*ranks.gathered(own)))
