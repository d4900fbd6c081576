import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from rlkit import ActorCriticAgent, EnvError, SerialSampler, UsageError
from rlkit.adapters.masks import MaskReader
from tests.toys import Masked, first_batch, parts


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


def test_a_key_called_mask_is_only_pointed_out():
    spec = SerialSampler(lambda: Masked("tianshou")).spec
    assert spec.mask_source is None
    assert "mask_key='mask'" in spec.summary()["masks"]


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


def test_masks_that_reset_leaves_out_are_not_silently_ignored():
    class Late(Masked):
        def reset(self, **options):
            observation, _ = super().reset(**options)
            self.mask[:] = True
            return observation, {}

    with pytest.raises(EnvError, match="from step but not from reset"):
        first_batch(Late)


def test_an_env_that_cannot_be_pickled_gives_the_same_masks(make_sampler):
    def make():
        env = Masked("method")
        env.lock = threading.Lock()
        return env

    sampler = make_sampler(make, 4, 16)
    batch = sampler.collect(ActorCriticAgent(sampler.spec, seed=0))
    np.testing.assert_array_equal(batch.mask, first_batch(Masked).mask)
