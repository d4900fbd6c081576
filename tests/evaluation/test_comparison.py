import math
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlkit import Case, EnvError, Policy, compare, evaluate, export_onnx
from rlkit.buffers import leaves
from rlkit.capture.onnx_runtime import import_onnxruntime
from rlkit.evaluation import metrics
from tests.agents.test_actor_critic import Own
from tests.toys import NESTED, VECTOR, Counter, Masked, Sampled, UsesGlobals, parts


class Lottery(gymnasium.Env):
    """One step, which pays the seed, plus the action times a bonus."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.luck, self.bonus = seed, (options or {}).get("bonus", 1)
        return 0, {}

    def step(self, action):
        info = {"time": np.float32(3 - action), "name": "x"} | ({"is_success": True} if action else {})
        return 0, self.luck + action * self.bonus, True, False, info


def test_statistics_by_hand():
    assert metrics.interquartile_mean([100, 1, 2, 3, 4, -50, 9, 0]) == 2.5
    assert metrics.interquartile_mean([7]) == 7
    # The mean of 100 draws of 0 or 1 is binomial, with 40 and 60 as its 2.5% and 97.5% points.
    assert metrics.bootstrap_interval([0, 1] * 50) == pytest.approx((0.4, 0.6), abs=0.011)
    infos = [{"won": True, "time": 4}, {}]
    assert metrics.values_of("won", infos) == [1, 0]
    assert metrics.mean(metrics.values_of("time", infos)) == 4
    assert metrics.values_of("success", infos) == [0, 0]
    assert math.isnan(metrics.mean(metrics.values_of("absent", infos)))


def test_pairing_removes_the_luck_of_the_episodes():
    result = compare({"one": lambda _: 1, "zero": lambda _: 0}, Lottery, 8, seed=10, info_keys=["time"])
    one, zero = result["policies"].values()
    assert (one["return_mean"], one["return_iqm"], one["return_std"]) == (
        14.5,
        14.5,
        pytest.approx(5.25**0.5),
    )
    assert (one["success_rate"], zero["success_rate"], zero["time_mean"]) == (1, 0, 3)
    assert [(d["metric"], d["mean"], d["low"], d["high"]) for d in result["differences"]] == [
        ("return", 1, 1, 1),
        ("success", 1, 1, 1),
        ("time", -1, -1, -1),
    ]


@pytest.mark.parametrize(
    ("policy", "reason"), [(lambda _: 7, "its action is 7"), (lambda _: {}["x"], "KeyError")]
)
def test_a_bad_policy_is_named(policy, reason):
    with pytest.raises(RuntimeError, match=f"the policy mine: The policy failed: {reason}"):
        compare({"mine": policy}, Lottery)


def test_cases_carry_reset_options():
    assert evaluate(lambda _: 1, Lottery, [Case(5, {"bonus": 10}), Case(2)]).returns == [15, 3]


class InPlace(gymnasium.Env):
    """Counts to 3, in arrays that it writes over."""

    observation_space, action_space = Box(0, 3, (1,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.count, self.mask = np.zeros(1, np.float32), np.eye(4)[0]
        return self.count, {}

    def step(self, action):
        self.count += 1
        self.mask[:] = np.roll(self.mask, 1)
        return self.count, 0, self.count[0] == 3, False, {}

    def action_masks(self):
        assert self.count[0] < 3, "it has terminated"
        return self.mask


def test_on_step_gets_the_next_observation_and_mask():
    steps = []
    evaluate("random", InPlace, 1, on_step=lambda _, step: steps.append(step))
    assert [(*step["observation"], *step["next_observation"]) for step in steps] == [(0, 1), (1, 2), (2, 3)]
    assert [step["next_mask"].argmax() for step in steps[:2]] == [1, 2]
    assert steps[2]["next_mask"] is None


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, observation, legal):
        self.calls += 1
        assert self.calls <= 5, "each episode gets a new one"
        return legal.argmax()


@pytest.mark.parametrize(
    "policy",
    [
        "random",
        Counting,
        lambda observation, mask: mask.argmax(),
        lambda observation, info: info["action_mask"].argmax(),
        lambda observation, *, env: env.mask.argmax(),
    ],
)
def test_plain_policies_get_what_they_ask_for(policy):
    assert evaluate(policy, Masked, 10).lengths == [5] * 10  # the env raises at an illegal action


@pytest.mark.parametrize("space", [Box(0, 1, (2,)), MultiDiscrete([2, 3], start=[1, 5])])
def test_random_play_varies_and_repeats(space):
    def actions():
        seen = []
        evaluate(
            "random",
            lambda: Sampled(VECTOR, space),
            5,
            on_step=lambda _, step: seen.append(tuple(step["action"])),
        )
        return seen

    assert actions() == actions()
    assert len(set(actions())) > 3


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gymnasium.wrappers.TimeLimit(UsesGlobals(), 3)])
def test_parallel_equals_serial(env):
    agent = parts(env)[1]
    assert evaluate(agent, env, 7, stochastic=True, workers=3) == evaluate(agent, env, 7, stochastic=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stuck_env_ends_an_evaluation(workers):
    with pytest.raises(EnvError, match="stuck"):
        evaluate(
            "random", lambda: Counter(change=lambda *_: time.sleep(999)), 1, workers=workers, timeout=0.5
        )


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (lambda: Masked("rllib", MultiDiscrete([2, 3], start=[1, 0])), {}),
        (
            lambda: Sampled(
                gymnasium.spaces.Dict(image=Box(0, 255, (2, 36, 36), np.uint8), rest=NESTED), Box(0, 5, (2,))
            ),
            {},
        ),
        (Masked, {"model": lambda spec: Own(n_actions=5)}),
    ],
)
def test_onnxruntime_gives_the_policys_actions_on_real_observations(env, agent):
    sampler, agent, algo = parts(env, agent=agent, algo={"lr": 3e-3})
    algo.update(sampler.collect(agent))
    names = export_onnx(Policy(agent), "policy.onnx")
    batch, session = sampler.collect(agent), import_onnxruntime().InferenceSession("policy.onnx")
    for row in range(16):
        observation, mask = (
            leaves(batch.observation[row, :1]),
            None if batch.mask is None else batch.mask[row, :1],
        )
        (action,) = session.run(["action"], dict(zip(names, [*observation, mask], strict=False)))
        expected = agent.actor()(observation, mask, None)[0]
        np.testing.assert_allclose(action, expected.clip(0, 5), atol=1e-3)
