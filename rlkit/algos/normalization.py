"""Keeping an agent's normalisers up with the batches."""

import itertools
from collections.abc import Sequence
from typing import Any

from rlkit import distributed
from rlkit.agents import NetworkAgent
from rlkit.buffers import Batch, leaves
from rlkit.buffers.arrays import Moments, flat, true_places
from rlkit.errors import warn
from rlkit.models.inputs import CandidateInput, NormalizedInput

# Statistics are taken over so many values at a time, which bounds the float64 copy.
_VALUES_AT_ONCE = 2**20
_MAX_IMAGES = 32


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
    """Add the valid steps to the statistics of all that the agent takes in."""
    rows = true_places(flat(batch.valid), batch.steps)
    mask = None if batch.mask is None else flat(batch.mask)
    observe_inputs(agent, [flat(leaf) for leaf in leaves(batch.observation)], rows, mask)
    observe_previous(agent, [flat(leaf) for leaf in leaves(batch.action)], flat(batch.reward), rows)


def observe_inputs(agent: NetworkAgent, observation: Sequence[Any], rows: Any, mask: Any = None) -> None:
    """Add these `rows` of raw observations to the statistics of their Boxes."""
    for leaf, raw in zip(agent.inputs, observation, strict=True):
        if isinstance(leaf, NormalizedInput):
            size = max(1, _VALUES_AT_ONCE // max(1, leaf.size))
            # Images are much alike, and taking all of them would cost a tenth of the update.
            used = rows[:: 1 + len(rows) // _MAX_IMAGES] if leaf.is_image else rows
            legal = mask if isinstance(leaf, CandidateInput) else None
            chunks = (used[start : start + size] for start in range(0, len(used), size))
            values = (
                agent.values_to_observe(leaf, raw[c], None if legal is None else legal[c]) for c in chunks
            )
            _add(leaf, [Moments.of(each) for each in values])


def observe_previous(agent: NetworkAgent, action: list[Any], reward: Any, rows: Any) -> None:
    """For a memory that is fed the previous action or reward."""
    if agent.state_size and (normalizer := (previous := agent.memory.previous).normalizer):
        values = previous.real_values([leaf[rows] for leaf in action], reward[rows])
        _add(normalizer, [Moments.of(values)] if len(rows) else [])


def _add(normalizer: NormalizedInput, moments: list[Moments]) -> None:
    """With those of the other ranks, so that all keep the same statistics."""
    normalizer.observe(itertools.chain(*distributed.all_gather(moments)))
