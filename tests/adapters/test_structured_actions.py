import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

from rlkit import EnvError, Runner, UsageError, evaluate, load_policy
from rlkit.adapters.mask_forms import find_given
from rlkit.adapters.masks import MaskReader, MaskSource
from rlkit.distributions import Categorical
from tests.distributions.test_distributions import samples
from tests.toys import Orders, Sampled, first_batch, parts

MIXED = Dict(
    move=Box(-2, 2, (2, 1), np.float64),
    rest=Tuple([Discrete(3, start=5), MultiBinary(2), Box(0, 9, (), np.int32)]),
    tools=MultiDiscrete([2, 3]),
)
CHAIN = Tuple([Discrete(2), Discrete(2), Discrete(3)])


@pytest.mark.parametrize("distribution", ["gaussian", "squashed", "beta"])
@pytest.mark.parametrize("vector", [False, True])
def test_nested_mixed_actions_train_and_play(distribution, vector):
    def single():
        return Sampled(action_space=MIXED)  # which refuses an action outside the space

    env = (lambda num_envs: SyncVectorEnv([single] * num_envs)) if vector else single
    Runner(*parts(env, agent={"distribution": distribution}), "run", quiet=True).train(iterations=2)
    for policy in (load_policy("run"), "random"):
        assert min(evaluate(policy, env, 3, stochastic=True).lengths) > 0


def test_each_discrete_part_has_its_own_mask_and_may_lack_one():
    mask = {"tools": [[1, 0], [0, 0, 1]], "rest": ([0, 1, 0], None, None)}
    assert MaskReader(MIXED).read(mask).tolist() == [0, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 1]
    with pytest.raises(UsageError, match=r"the parts \['tool'\], but the action has"):
        MaskReader(MIXED).read({"tool": [1] * 5})
    with pytest.raises(UsageError, match=r"\['rest'\]\[0\] has shape \(2,\).* needs shape \(3,\)"):
        MaskReader(MIXED).read({"rest": ([0, 1], None, None)})


@pytest.mark.parametrize(
    ("shapes", "given"),
    [
        ([(2,), (2,), (3,)], ()),
        ([(2,), (2, 2), (2, 3)], ((), (0,), (1,))),
        ([(2,), (2,), (2, 1, 3)], ((), (), (0,))),
        ([(2,), (2,), (2, 2, 3)], ((), (), (0, 1))),
    ],
)
def test_a_tables_axes_name_the_parts_before_it(shapes, given):
    masks = [np.ones(shape) for shape in shapes]
    assert find_given(masks, CHAIN, "it") == find_given(masks, MultiDiscrete([2, 2, 3]), "it") == given


def test_an_unmasked_part_keeps_its_place():
    assert find_given((np.ones(2), None, np.ones((2, 3))), CHAIN, "it") == ((), (), (1,))


def test_a_vector_env_batches_a_mask_in_the_observation_part_by_part():
    class OnlyOne(Sampled):
        def __init__(self):
            super().__init__(
                Dict(x=Discrete(2), action_mask=Tuple([MultiBinary(3)] * 2)), MultiDiscrete([3, 3])
            )
            self.observation_space.sample = lambda: {
                "x": 0,
                "action_mask": (np.eye(3, dtype=np.int8)[0], np.eye(3, dtype=np.int8)[2]),
            }

    batch = first_batch(lambda num_envs: SyncVectorEnv([OnlyOne] * num_envs), 2)
    assert (batch.action[batch.valid] == [0, 2]).all()


def test_conditional_probabilities_by_hand():
    distribution, rows = Categorical([2, 3], given=((), (0,))), 20_000
    # After 0 only 0 is legal; after 1, both others.
    mask, logits = torch.tensor([[1, 1, 1, 0, 0, 0, 1, 1]]).bool(), torch.tensor([[1, 3, 5, 1, 2]]).log()
    expected = {(0, 0): 1 / 4, (1, 1): 3 / 4 * 1 / 3, (1, 2): 3 / 4 * 2 / 3, (0, 1): 0, (1, 0): 0}
    drawn = samples(distribution, logits, mask, rows)
    for action, chance in expected.items():
        assert (drawn == action).all(1).mean() == pytest.approx(chance, rel=0.05)
        assert distribution.score(logits, mask, torch.tensor([action]))[0].exp() == pytest.approx(chance)
    assert distribution.greedy(logits, mask).tolist() == [[1, 2]]


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_is_refused_exactly_if_it_has_a_dead_end_and_else_gives_legal_actions(seed):
    rng, given = np.random.default_rng(seed), ((), (0,), (1,))
    a, b, c = masks = [rng.random(shape) < 0.55 for shape in ((2,), (2, 2), (2, 3))]
    reader = MaskReader(CHAIN, MaskSource("info", "m", given))
    if not (a.any() and b[a].any(1).all() and c[b[a].any(0)].any(1).all()):
        with pytest.raises(UsageError, match="no legal action"):
            reader.read(masks)
        return
    distribution, flat = Categorical([2, 2, 3], given=given), reader.read(masks)
    i, j, k = samples(distribution, torch.zeros(1, 7), torch.tensor(flat)[None], 50).T
    assert (a[i] & b[i, j] & c[j, k]).all()


def test_conditional_masks_learn_with_one_logit_for_each_value():
    sampler, agent, algo = parts(Orders, 8, 64, algo={"lr": 3e-3, "gamma": 0.0})
    assert agent.distribution.size == 4 + 3 + 1
    assert "part 0 given [1]" in sampler.spec.summary()["masks"]
    Runner(sampler, agent, algo, "run", quiet=True).train(8_000)
    mask = {"unit": [1, 1, 0], "target": [[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]]}
    action = load_policy("run").act(np.zeros(3), mask)
    assert (action["unit"], action["target"]) == (2, 1)
    assert action["speed"] == pytest.approx([3], abs=0.8)  # it starts at 2
    assert evaluate("random", Orders, 20).return_mean < evaluate(agent, Orders, 20).return_mean


def test_a_table_before_the_part_that_indexes_it_is_explained():
    with pytest.raises(UsageError, match="List those parts first"):
        first_batch(lambda: Orders(lambda mask: dict(reversed(mask.items()))))


def test_a_dead_end_names_the_env_and_the_choice():
    with pytest.raises(
        (EnvError, UsageError), match=r"env \d.* after the legal choice \[\d\] of parts \[1\]"
    ):
        first_batch(lambda: Orders(lambda mask: mask | {"unit": np.ones(3, bool)}))
