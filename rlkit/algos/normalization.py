"""Updates the running statistics of an agent's input normalisers."""

import itertools
from collections.abc import Sequence

from rlkit import distributed
from rlkit.agents import NetworkAgent
from rlkit.buffers import Array, Batch, leaves
from rlkit.buffers.arrays import Moments, Values, flat, true_places
from rlkit.errors import warn
from rlkit.models.inputs import CandidateInput, NormalizedInput

# Statistics are computed over this many values at a time, which limits the size of the float64 copy.
_CHUNK_VALUES = 2**20
_MAX_IMAGES = 32


def normalizers(agent: NetworkAgent) -> list[NormalizedInput]:
    remembered = [agent.memory.previous.normalizer] if agent.state_size else []
    return [leaf for leaf in (*agent.inputs, *remembered) if isinstance(leaf, NormalizedInput)]


def normalizes_by_default(agent: NetworkAgent) -> bool:
    """False for a user's module, which may rely on raw values such as zeros that mark padding."""
    return not (agent.own_module or _takes_raw_values(agent))


def prepare(agent: NetworkAgent, normalizes: bool) -> None:
    """Resets an untrained agent's normalisers. It first acts on zeros, because raw values may be huge.

    A trained agent keeps the normalisation that it was trained with.
    """
    for normalizer in normalizers(agent) if agent.is_untrained else ():
        normalizer.reset(normalizes)
    if normalizes and _takes_raw_values(agent):
        warn("These weights were trained on raw observations, and so go on getting them.")


def begin(agent: NetworkAgent, batch: Batch) -> None:
    """Initialises the statistics before the first gradient step.

    The batch stays usable, because the initial weights would have acted much the same on normalised inputs.
    """
    if any(normalizer.is_blank for normalizer in normalizers(agent)):
        observe(agent, batch)
        forget(agent)  # the batch is counted later, like any other


def forget(agent: NetworkAgent) -> None:
    for normalizer in normalizers(agent):
        normalizer.forget()


def observe(agent: NetworkAgent, batch: Batch) -> None:
    """Adds the batch's valid steps to the statistics of all the agent's inputs."""
    indices = true_places(flat(batch.valid), batch.steps)
    mask = None if batch.mask is None else flat(batch.mask)
    observe_inputs(agent, [flat(leaf) for leaf in leaves(batch.observation)], indices, mask)
    observe_previous(agent, [flat(leaf) for leaf in leaves(batch.action)], flat(batch.reward), indices)


def observe_inputs(
    agent: NetworkAgent, observation: Sequence[Array], indices: Array, mask: Array | None = None
) -> None:
    """Adds the raw observations at `indices` to the statistics of their Box leaves."""
    for leaf, raw in zip(agent.inputs, observation, strict=True):
        if isinstance(leaf, NormalizedInput):
            size = max(1, _CHUNK_VALUES // max(1, leaf.size))
            # Images are much alike, and using all of them would cost a tenth of the update.
            used = indices[:: 1 + len(indices) // _MAX_IMAGES] if leaf.is_image else indices
            legal = mask if isinstance(leaf, CandidateInput) else None
            chunks = (used[start : start + size] for start in range(0, len(used), size))
            values = (
                agent.values_to_observe(leaf, raw[c], None if legal is None else legal[c]) for c in chunks
            )
            _add(leaf, [Moments.of(each) for each in values if len(each)])


def observe_previous(agent: NetworkAgent, action: list[Values], reward: Values, indices: Values) -> None:
    """Updates the statistics of the previous action and reward, if a recurrent agent takes them."""
    if agent.state_size and (normalizer := (previous := agent.memory.previous).normalizer):
        values = previous.real_values([leaf[indices] for leaf in action], reward[indices])
        _add(normalizer, [Moments.of(values)] if len(indices) else [])


def _takes_raw_values(agent: NetworkAgent) -> bool:
    """Whether the weights were trained on unnormalised observations."""
    is_raw = [] if agent.is_untrained else [normalizer.is_raw for normalizer in normalizers(agent)]
    return bool(is_raw) and all(is_raw)


def _add(normalizer: NormalizedInput, moments: list[Moments]) -> None:
    """Adds the moments of every rank, so that all ranks keep the same statistics."""
    normalizer.observe(itertools.chain(*distributed.all_gather(moments)))
