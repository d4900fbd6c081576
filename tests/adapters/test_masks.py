import threading
from collections import deque
from decimal import Decimal
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rlkit import ActorCriticAgent, EnvError, EnvSpec, SerialSampler, UsageError, evaluate
from rlkit.adapters.masks import MaskReader
from tests.adapters.test_vector import vectorised
from tests.toys import Counter, Masked, Sampled, first_batch, parts


@pytest.mark.parametrize(
    ("convention", "key", "told"),
    [
        ("method", None, "env.action_masks()"),
        ("pettingzoo", None, "observation['action_mask']"),
        ("rllib", None, "observation['action_mask']"),
        ("tianshou", "mask", "observation['mask']"),
    ],
)
def test_every_convention_gives_the_same_batch(convention, key, told):
    sampler, agent, _ = parts(lambda: gymnasium.Wrapper(Masked(convention)), mask_key=key)
    batch, expected = sampler.collect(agent), first_batch(Masked)
    assert sampler.spec.summary()["masks"] == f"from {told}"
    assert 0.3 < batch.mask.mean() < 0.9
    np.testing.assert_array_equal(batch.mask, expected.mask)
    np.testing.assert_array_equal(batch.action, expected.action)


class Shop(gymnasium.Env):
    """Action 1 is illegal, which it says under `name`, in `place`."""

    def __init__(self, place, name, mask=(1, 0, 1)):
        self.place, self.name, self.mask = place, name, np.int8(mask)
        self.action_space = Discrete(3)
        own = {name: Box(0, 9, self.mask.shape, np.int8)} if place == "observation" else {}
        self.observation_space = Dict({"load": Discrete(2), **own})
        if place in ("method", "attribute"):
            setattr(self, name, self.mask if place == "attribute" else lambda: self.mask)

    def reset(self, *, seed=None, options=None):
        own = {self.name: self.mask}
        return {"load": 0} | (own if self.place == "observation" else {}), own if self.place == "info" else {}

    def step(self, action):
        observation, info = self.reset()
        return observation, float(action == 1), True, False, info


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("name", ["action_mask", "action_masks"])
@pytest.mark.parametrize("place", ["observation", "info", "method", "attribute"])
def test_either_name_is_a_mask_in_any_place(place, name, mode):
    def make():
        return Shop(place, name)

    env = vectorised(make, mode) if mode else make
    batch = first_batch(env)
    assert set(batch.action[batch.valid]) == {0, 2}
    assert list(dict(batch.observation.items())) == ["load"]
    assert evaluate("random", env, 20).return_mean == 0


@pytest.mark.parametrize("other", [lambda state: [1, 0, 0], False, None])
def test_something_else_called_action_mask_is_left_alone(other):
    def make():
        env = Sampled()
        env.action_mask = other
        return env

    assert SerialSampler(make).spec.mask_source is None


@pytest.mark.parametrize("place", ["observation", "info"])
def test_a_key_called_mask_that_could_be_one_needs_the_users_word(place):
    def make():
        return Shop(place, "mask")

    for env in (make, vectorised(make)):
        with pytest.raises(UsageError, match=rf"{place}\['mask'\] .*mask_key='mask'.*masks=False"):
            SerialSampler(env)
    for options, illegal_is_taken in (({"mask_key": "mask"}, False), ({"masks": False}, True)):
        agent = parts(make, **options)[1]
        assert any(evaluate(agent, make, 30, stochastic=True).returns) == illegal_is_taken


def test_a_nested_mask_is_not_silently_ignored():
    def make():
        env = Shop("observation", "action_mask")
        return gymnasium.wrappers.TransformObservation(
            env, lambda own: {"me": own}, Dict(me=env.observation_space)
        )

    with pytest.raises(UsageError, match=r"observation\['me'\]\['action_mask'\] .*to the top.*masks=False"):
        SerialSampler(make)


@pytest.mark.parametrize("mask", [(1, 0, 1, 1), (1, 0, 2), (0, 0, 0)])
def test_a_key_called_mask_that_cannot_be_one_is_an_input(mask):
    assert "mask" in SerialSampler(lambda: Shop("observation", "mask", mask)).spec.observation_space.spaces


@pytest.mark.parametrize(
    ("place", "name"), [("observation", "action_masks"), ("observation", "mask"), ("info", "action_masks")]
)
def test_a_policy_from_before_a_mask_was_found_acts_as_it_trained(place, name):
    def make():
        return Shop(place, name)

    stored = SerialSampler(make, masks=False).spec.to_json() | {"masks": True}
    for newer in ("version", "clipped_to", "normalizer"):
        del stored[newer]
    agent = ActorCriticAgent(EnvSpec.from_json(stored), seed=0)
    assert any(evaluate(agent, make, 30, stochastic=True).returns)


@pytest.mark.parametrize(
    ("space", "raw"),
    [
        (Discrete(6), np.array([[1, 1, 0], [0, 0, 1]], bool)),
        (Discrete(6), np.asfortranarray([[1, 1, 0], [0, 0, 1]])),
        (Discrete(6), [[1, 1], [0, 0], [0, 1]]),
        (Discrete(6), [[1], [1, 0], [0, 0, 1]]),
        (Discrete(6), [1, np.array([1]), 0, Fraction(0), torch.tensor(0), Decimal(1)]),
        (Discrete(6), torch.tensor([1, 1, 0, 0, 0, 1], dtype=torch.bfloat16, requires_grad=True)),
        (Discrete(6), np.array([True, 1, 0, 0.0, False, 1], object)),
        (Discrete(6), deque([1, 1, 0, 0, 0, 1])),
        (MultiDiscrete([4, 2]), [np.array([[1, 1], [0, 0]]), torch.tensor([0.0, 1], requires_grad=True)]),
        (MultiDiscrete([4, 2]), np.array([[1], [1], [0], [0], [0], [1]])),
        (Dict(a=Discrete(4), b=Discrete(2)), {"a": [[1, 1], [0, 0]], "b": (0, 1)}),
    ],
)
def test_any_container_and_any_board_is_read_in_row_order(space, raw):
    assert MaskReader(space).read(raw).tolist() == [1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("space", "raw"),
    [
        (Discrete(2), {0, 1}),
        (Discrete(2), "01"),
        (Discrete(2), [1, None]),
        (Discrete(2), {"a": 1, "b": 0}),
        (Discrete(2), [[1, 0], [1]]),
        (Discrete(2), []),
        (MultiBinary(3), np.ones((2, 3))),
        (MultiDiscrete([2, 2]), [[1, "x"], [1, 0]]),
    ],
)
def test_a_bad_mask_is_refused_by_name(space, raw):
    with pytest.raises(UsageError, match=r"^the mask"):
        MaskReader(space).read(raw)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("convention", ["method", "info"])
def test_a_board_gives_the_batch_of_its_flat_mask(convention, mode):
    def batch(form):
        def make():
            return Masked(convention, Discrete(6), form)

        return first_batch(vectorised(make, mode) if mode else make)

    np.testing.assert_array_equal(batch(lambda mask: mask.reshape(2, 3)).mask, batch(None).mask)


def test_a_wrappers_own_mask_method_is_found():
    class OnlyLeft(gymnasium.Wrapper):
        def action_masks(self):
            return [True, False]

    batch = first_batch(lambda: gymnasium.Wrapper(OnlyLeft(gymnasium.make("CartPole-v1"))))
    assert not batch.action.any()


def test_masks_can_be_turned_off():
    assert first_batch("Taxi-v4", masks=False).mask is None


def test_an_unknown_key_lists_the_ones_there():
    with pytest.raises(UsageError, match=r"'legal'.*\['prob', 'action_mask'\]"):
        SerialSampler("Taxi-v4", mask_key="legal")


@pytest.mark.parametrize(
    ("space", "form"),
    [
        (Discrete(4, start=-2), lambda mask: mask.tolist()),
        (MultiDiscrete([2, 3, 4]), None),
        (MultiDiscrete([2, 3, 4], start=[1, 0, 7]), lambda mask: np.split(mask, [2, 5])),
        (
            MultiDiscrete([[2, 3], [3, 2]]),
            lambda mask: tuple(part.tolist() for part in np.split(mask, [2, 5, 8])),
        ),
        (MultiBinary(3), None),
        (MultiBinary(3), lambda mask: mask.reshape(3, 2)),
    ],
)
def test_no_illegal_action_while_learning(space, form):
    sampler, agent, algo = parts(lambda: Masked("method", space, form), algo={"lr": 0.05})
    for _ in range(4):
        batch = sampler.collect(agent)  # the env raises at an illegal action
        algo.update(batch)
    assert not batch.mask.all()


def test_a_wrong_shape_gives_the_right_one():
    with pytest.raises(UsageError, match=r"env 0 .*shape \(4,\).*needs shape \(5,\).*lengths \[2, 3\]"):
        SerialSampler(lambda: Masked("info", MultiDiscrete([2, 3]), lambda mask: mask[1:]))


@pytest.mark.parametrize(
    "raw", [[0, -np.inf, 0], np.array([0, 1, 2], np.int8), [1, np.nan, 0], ["a", "b", "c"]]
)
def test_additive_masks_and_lists_of_indices_are_refused(raw):
    with pytest.raises(UsageError, match="only 1 or true"):
        MaskReader(Discrete(3)).read(raw)


class RunsOut(Masked):
    """Has no legal action after its third step, or with `omit` no mask."""

    def __init__(self, ending, omit=False):
        super().__init__()
        self.ending, self.omit = ending, omit

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        if self.t < 3:
            return observation, reward, False, False, info
        info = {} if self.omit else {"action_mask": np.zeros(5, bool)}
        return observation, reward, self.ending == "terminated", self.ending == "truncated", info


@pytest.mark.parametrize(("omit", "message"), [(False, "no legal action"), (True, "from info.* is missing")])
def test_no_legal_action_names_env_and_step(make_sampler, omit, message):
    sampler = make_sampler(lambda: RunsOut(None, omit), n_envs=1)
    with pytest.raises(EnvError, match=rf"env 0 .* step 3 .*{message}"):
        sampler.collect(ActorCriticAgent(sampler.spec))


@pytest.mark.parametrize("omit", [False, True])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_no_legal_action_is_fine_on_a_final_observation(ending, omit):
    sampler, agent, algo = parts(lambda: RunsOut(ending, omit))
    batch = sampler.collect(agent)
    assert {episode.length for episode in batch.episodes} == {3}
    assert np.isfinite(list(algo.update(batch).values())).all()


@pytest.mark.parametrize("horizon", [1, 3, 8])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("omit", [False, True])
def test_a_final_observation_without_legal_actions_keeps_the_mask_before_it(omit, mode, horizon):
    def make():
        return RunsOut("truncated", omit)

    def as_vector(num_envs):
        return gymnasium.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode)

    sampler, agent, _ = parts(as_vector if mode else make, horizon=horizon)
    before = []
    for _ in range(8):
        batch = sampler.collect(agent)
        before += batch.mask[:-1][batch.truncated].tolist()
        np.testing.assert_array_equal(batch.mask[1:][batch.truncated], batch.mask[:-1][batch.truncated])
    assert not np.all(before)


@pytest.mark.parametrize("name", ["action_mask", "action_masks"])
def test_masks_that_reset_leaves_out_are_not_silently_ignored(name):
    def late():
        return Counter(change=lambda _, result: result[4].update({name: np.ones(2)}))

    for env in (late, vectorised(late)):
        with pytest.raises(EnvError, match=rf"{name}'\] comes from step but not from reset"):
            first_batch(env)


def test_an_env_that_cannot_be_pickled_gives_the_same_masks(make_sampler):
    def make():
        env = Masked("method")
        env.lock = threading.Lock()
        return env

    sampler = make_sampler(make, 4, 16)
    batch = sampler.collect(ActorCriticAgent(sampler.spec, seed=0))
    np.testing.assert_array_equal(batch.mask, first_batch(Masked).mask)
