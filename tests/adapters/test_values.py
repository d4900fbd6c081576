"""Numbers are taken in any container, and anything else is refused by the name of its field."""

from collections import deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from rlkit import ActorCriticAgent, EnvError, EnvSpec, Policy, UsageError, evaluate
from rlkit.adapters.values import observation_reader
from tests.toys import VECTOR, Counter, first_batch

FIELDS = ["observation", "reward", "terminated", "truncated", "info", "time"]


def objects(values):
    return np.array(values, object)


FORMS = {
    "list": lambda x: x.tolist(),
    "column": lambda x: x[..., None].tolist(),
    "row": lambda x: x[None],
    "deque": lambda x: deque(np.atleast_1d(x)),
    "ragged": lambda x: [np.array([e]) if i % 2 else e for i, e in enumerate(np.atleast_1d(x).tolist())],
    "objects": objects,
    "fractions": lambda x: np.frompyfunc(Fraction, 1, 1)(objects(x)),
    "decimals": lambda x: np.frompyfunc(Decimal, 1, 1)(objects(x)),
    "bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
    "tensors": lambda x: list(torch.tensor(np.atleast_1d(x), requires_grad=True)),
}


class Changed(VectorWrapper):
    def __init__(self, num_envs, change):
        super().__init__(SyncVectorEnv([Counter] * num_envs))
        self.change = change

    def step(self, actions):
        return self.change(list(self.env.step(actions)))


def batch_with(change, is_vector, **options):
    """Of two `Counter`s, whose steps return `change(result)`."""
    if is_vector:
        return first_batch(lambda num_envs: Changed(num_envs, change), 2, 3, **options)
    return first_batch(lambda: Counter(change=lambda _, result: change(result)), 2, 3, **options)


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_field_is_taken_in_every_form(form, is_vector):
    def change(result):
        *fields, time = (FORMS[form](np.float64(field)) for field in (*result[:4], result[1] / 2))
        return *fields, {"time": time}

    batch = batch_with(change, is_vector, duration_key="time")
    assert batch.observation[:3, 1].tolist() == [[1, 0], [1, 1], [1, 2]]
    assert batch.reward[:, 1].tolist() == [1, 2, 3]
    assert batch.duration[:, 1].tolist() == [0.5, 1, 1.5]
    assert batch.terminated[:, 1].tolist() == [False, False, True]
    assert not batch.truncated.any()


@pytest.mark.parametrize("is_vector", [False, True])
def test_an_info_of_none_is_an_empty_one(is_vector):
    assert batch_with(lambda result: (*result[:4], None), is_vector).episodes[0].info == {}


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("bad", ["1", {1, 2}, [1, 2, 3], [[1], [2, "x"]], 1j, Ellipsis, np.nan], ids=repr)
@pytest.mark.parametrize("field", FIELDS)
def test_a_bad_value_is_refused_by_the_name_of_its_field(field, bad, is_vector):
    def change(result):
        result[4] = {"time": bad if field == "time" else result[1]}
        if field != "time":
            result[FIELDS.index(field)] = bad
        return result

    with pytest.raises(EnvError, match=rf"\d( of .*)?: (the |info\[')?{field}"):
        batch_with(change, is_vector, duration_key="time")


@pytest.mark.parametrize("kind", ["SyncVectorEnv", "DummyVecEnv"])
@pytest.mark.parametrize(
    ("field", "bad", "message"),
    [
        (0, [1, 2, 3], r"env 0 of the \w+, observation has shape \(3,\), but its space declares \(2,\)"),
        (0, ["a", "b"], "observation must be numbers"),
        (0, [[1], [2]], "needs each observation in the shape and dtype of Box"),
        (1, [1, 2], r"env 0 of the \w+, .*the reward"),
        (2, np.ones(2, bool), "terminated"),
        (None, None, r": ZeroDivisionError: division by zero$"),
    ],
)
def test_a_value_that_a_vector_env_cannot_stack_is_named(kind, field, bad, message):
    module = "gymnasium.vector" if kind == "SyncVectorEnv" else "stable_baselines3.common.vec_env"
    stack = getattr(pytest.importorskip(module), kind)

    def change(_, result):
        return 1 / 0 if field is None else [bad if i == field else value for i, value in enumerate(result)]

    def make(num_envs):
        return stack([lambda: Counter(change=change)] * num_envs)

    with pytest.raises(EnvError, match=message):
        first_batch(make, 2)
    with pytest.raises(EnvError, match=message):
        evaluate("random", make, 1)


def test_a_first_observation_that_cannot_be_stacked_is_named():
    def make():
        env = Counter()
        env.observation_space = VECTOR
        return env

    with pytest.raises(UsageError, match=r"in reset: .*observation has shape \(2,\)"):
        first_batch(lambda num_envs: SyncVectorEnv([make] * num_envs), 2)


def test_one_reward_does_not_do_for_all_of_a_vectors_envs():
    with pytest.raises(EnvError, match="reward needs an entry for each of the 2 envs"):
        batch_with(lambda result: (result[0], result[1][:1], *result[2:]), True)


@pytest.mark.parametrize(
    ("shape", "value"),
    [
        ((6,), np.arange(6).reshape(2, 3)),
        ((6,), [0, np.array([1, 2]), [3, 4, 5]]),
        ((2, 3), range(6)),
        ((2, 3), [[0, 1, np.array([2])], torch.arange(3, 6)]),
        ((1, 2, 3), np.arange(6).reshape(2, 3, 1)),
    ],
)
def test_a_flat_layout_is_in_row_order(shape, value):
    assert observation_reader(Box(0, 9, shape))(value).tolist() == np.arange(6).reshape(shape).tolist()


@pytest.mark.parametrize("value", [np.zeros((4, 5, 3)), np.zeros((20, 3)), [[0] * 10, [0] * 50]])
def test_another_layout_is_not_reinterpreted(value):
    with pytest.raises(UsageError, match=r"observation has .*shape"):
        observation_reader(Box(0, 9, (3, 4, 5)))(value)


def test_a_policy_takes_and_refuses_what_a_sampler_does():
    policy = Policy(ActorCriticAgent(EnvSpec(VECTOR, Counter().action_space)))
    for form in FORMS.values():
        assert [policy.act(form(np.ones(3)), form(mask)) for mask in np.eye(2)] == [0, 1]
    with pytest.raises(UsageError, match="observation must be numbers"):
        policy.act([0, "x", [1]])
    with pytest.raises(UsageError, match="the mask must hold"):
        policy.act(np.ones(3), {0, 1})
