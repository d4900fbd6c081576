import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from rlkit import ActorCriticAgent, EnvSpec, UsageError, clone, record
from rlkit.adapters.masks import MaskSource
from rlkit.agents.actions import CandidateSet
from rlkit_envs.search_and_clear import greedy
from tests.toys import Sampled, parts

SITES = "rlkit_envs:SearchAndClear-v0"


def test_order_and_padding_do_not_matter_even_after_normalising():
    sampler, agent, algo = parts(SITES, agent={"candidates": "sites"}, algo={"lr": 1e-2})
    for _ in range(2):
        algo.update(batch := sampler.collect(agent))
    sites, status, mask = (
        torch.tensor(x[9]) for x in (*dict(batch.observation.items()).values(), batch.mask)
    )
    logits, value, _ = agent([sites, status], mask)
    assert logits[mask].std() > 1e-3
    order, spoiled = torch.randperm(9), torch.where(mask[..., None], sites, 1e30)
    shuffled, same_value, _ = agent([spoiled[:, order], status], mask[:, order])
    torch.testing.assert_close(shuffled[mask[:, order]], logits[:, order][mask[:, order]])
    torch.testing.assert_close(same_value, value)


def test_statistics_leave_padding_out():
    sampler, agent, algo = parts(SITES, agent={"candidates": "sites"})
    algo.update(batch := sampler.collect(agent))
    legal = batch.observation["sites"][:-1][batch.mask[:-1] & batch.valid[..., None]]
    np.testing.assert_allclose(agent.inputs[0].mean, legal.mean(0), atol=1e-4)


def test_the_scores_take_their_place_among_other_parts():
    actions = Tuple([Discrete(2), Box(0, 1, (1,)), Discrete(5), Discrete(3)])
    agent = parts(lambda: Sampled(Box(-1, 1, (5, 2)), actions), agent={"candidates": "observation"})[1]
    rows = torch.rand(1, 5, 2)
    outputs, flipped = agent([rows])[0][0], agent([rows.flip(1)])[0][0]
    torch.testing.assert_close(flipped, outputs[[0, 1, 6, 5, 4, 3, 2, 7, 8, 9, 10]])


def test_under_a_conditional_mask_only_legal_choices_make_a_candidate_count():
    spec = EnvSpec(Box(0, 1, (3, 2)), Tuple([Discrete(2), Discrete(3)]), MaskSource("info", "m", ((), (0,))))
    mask = np.array([[1, 0, 0, 1, 0, 1, 1, 1], [1, 1, 0, 1, 0, 0, 0, 1]], bool)
    assert CandidateSet(spec, "observation").legal(mask).tolist() == [[0, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize(("name", "message"), [("item", "There is items"), ("items", r"one Discrete\(5\)")])
def test_a_list_that_does_not_fit_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        parts(lambda: Sampled(Dict(items=Box(0, 1, (5, 2)))), agent={"candidates": name})


def test_the_choice_heeds_what_is_outside_the_list():
    """The rule reloads only with no charges left, and no row of the list shows those."""
    shown = record(greedy, SITES, 150)
    agent = ActorCriticAgent(shown.spec, candidates="sites", activation="relu", seed=0)
    clone(agent, shown)
    steps = shown.steps.torch()
    chosen = agent.act([steps.observation.sites, steps.observation.status], steps.mask, None, None)[0]
    assert (steps.action[chosen == 0] == 0).float().mean() > 0.9
