import importlib.util
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from rlkit import ActorCriticAgent, EnvError, Runner, SerialSampler, UsageError, evaluate, load_policy
from tests.adapters.test_old_gym import Corridor
from tests.toys import NESTED, VECTOR, Counter, Sampled, failing, first_batch, parts, weights

OBSERVATIONS = [
    Box(-1, 1, ()),
    Box(-np.inf, np.inf, (60,), np.float64),
    Box(0, 9, (3, 3), np.uint16),
    Box(0, 1, (4,), bool),
    Box(0, 255, (7, 7, 3), np.uint8),
    Box(0, 255, (40, 36, 3), np.uint8),
    Box(0, 255, (36, 36), np.uint8),
    Box(0, 255, (2, 36, 36, 3), np.uint8),
    Box(0, 1, (2, 36, 40)),
    Box(-np.inf, np.inf, (36, 36, 2)),
    Dict(empty=Box(0, 1, (0,)), index=Discrete(2)),
    Discrete(4, start=3),
    MultiDiscrete([[2, 3], [4, 5]], np.uint8),
    MultiBinary([2, 3]),
    NESTED,
    Dict({1: VECTOR, 2: Discrete(2), 3: Dict({})}),
    Tuple((Box(0, 255, (1, 36, 36), np.uint8), Discrete(3), VECTOR)),
]
ACTIONS = [
    Discrete(1),
    Discrete(3, start=-1, dtype=np.int32),
    MultiDiscrete([[2, 3], [3, 4]], np.int16, start=[[1, 0], [0, -5]]),
    MultiBinary([2, 2]),
    Box(-0.1, 0.3, (), np.float64),
    Box(np.float32([[0, 5], [-np.inf, 2]]), np.float32([[np.inf, 5], [-3, 900]])),
    Box(-3, 3, (2,), np.int32),
]


@pytest.mark.parametrize(
    "spaces", [(s, None) for s in OBSERVATIONS] + [(VECTOR, s) for s in ACTIONS], ids=str
)
def test_every_space_trains_saves_and_acts(spaces):
    def make():
        return Sampled(*spaces)

    sampler, agent, algo = parts(make, 2, 8)
    before, runner = weights(agent), Runner(sampler, agent, algo, quiet=True)
    runner.train(iterations=2)
    assert not torch.equal(weights(agent), before)
    policy = load_policy(runner.run_dir)
    assert torch.equal(weights(policy.agent), weights(agent))
    assert len(evaluate(policy, make, 2, stochastic=True).returns) == 2  # the env checks each action


@pytest.mark.parametrize(
    ("spaces", "named"),
    [
        ((Dict({"deep": Tuple((VECTOR, Text(5)))}), None), r"Text space at observation_space\['deep'\]\[1\]"),
        ((Sequence(VECTOR), None), "items the Sequence"),
        ((VECTOR, Dict({1: Discrete(2)})), "Dict at action_space must be strings"),
    ],
)
def test_a_space_that_cannot_be_taken_is_named(make_sampler, spaces, named):
    with pytest.raises(UsageError, match=named):
        make_sampler(lambda: Sampled(*spaces))


def test_images_stay_bytes_in_the_batch():
    assert first_batch(lambda: Sampled(OBSERVATIONS[5]), 2, 2).observation.dtype == np.uint8


def test_an_env_may_reuse_its_arrays_and_change_its_action():
    class Thrifty(gymnasium.Env):
        observation_space, action_space = Box(0, 9, (1,)), Box(-1, 1, (1,))

        def __init__(self):
            self.state = np.zeros(1, np.float32)
            self.info = {"state": self.state}

        def reset(self, *, seed=None, options=None):
            self.state[:] = 0
            return self.state, self.info

        def step(self, action):
            self.state += 1
            action[:] = 99
            return self.state, np.array([2.0]), np.False_, self.state == 2, self.info

    batch = first_batch(Thrifty, 1, 4)
    assert batch.observation.ravel().tolist() == [0, 1, 2, 0, 1]
    assert batch.action.max() < 99
    assert (batch.episodes[0].total_reward, batch.episodes[0].info["state"].tolist()) == (4, [2])


def test_info_may_hold_anything(make_sampler):
    def change(env, result):
        result[4] = {
            "name": "x",
            "nothing": None,
            f"key{env.episode}": [1],
            "deep": {"lock": threading.Lock()},
        }

    sampler = make_sampler(lambda: Counter(change=change))
    infos = [episode.info for episode in sampler.collect(ActorCriticAgent(sampler.spec)).episodes]
    assert (infos[0]["name"], infos[0]["nothing"], infos[0]["key1"], infos[-1]["key2"]) == (
        "x",
        None,
        [1],
        [1],
    )
    assert "lock" in infos[0]["deep"]["lock"]


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.float32([0, np.nan]), "observation holds NaN"),
        (0, [np.inf, 0], "observation holds NaN, infinity"),
        (0, np.float64([1e300, 0]), "too large for float32"),
        (0, np.float32([1]), r"observation has shape \(1,\), but its space declares \(2,\)"),
        (0, None, "observation must be numbers"),
        (1, float("nan"), "reward is nan"),
        (1, -np.inf, "reward is -inf"),
        (1, None, "reward must be one number"),
    ],
)
@pytest.mark.parametrize("make_sampler", ["serial", "cpu"], indirect=True)
def test_bad_values_name_env_step_and_field(make_sampler, position, value, message):
    sampler = make_sampler(failing(3, 5, lambda result: result.__setitem__(position, value)))
    with pytest.raises(EnvError, match=rf"env 3 .* step 5 \(step 2 of its episode\): .*{message}"):
        sampler.collect(ActorCriticAgent(sampler.spec))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (
            Dict({"a": Dict({"b": VECTOR})}),
            {"a": {"b": [0, np.nan, 0]}},
            r"observation\['a'\]\['b'\] holds NaN",
        ),
        (Dict({"a": VECTOR}), {"b": 0}, "has no part 'a'"),
        (Discrete(3), 3, r"outside Discrete\(3\)"),
        (MultiDiscrete([2, 2]), [0, -1], "outside MultiDiscrete"),
        (Box(0, 255, (1,), np.uint8), [0.5], "uint8 cannot"),
        (Box(0, 1, (99,), np.float16), np.full(99, np.inf, np.float16), "holds NaN, infinity"),
    ],
)
def test_an_observation_that_belies_its_space_is_refused(space, value, message):
    class Liar(Sampled):
        def reset(self, **_):
            return value, {}

    with pytest.raises(UsageError, match=message):
        SerialSampler(lambda: Liar(space))


def test_mistakes_with_factories():
    env, old, sizes = Counter(), Corridor(), iter(range(2, 99))
    for mistake, message in [
        (env, "function that makes a new env"),
        (lambda: env, "same env twice"),
        (lambda: None, "not an env"),
        (lambda: old, "same env twice"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "vector env of 2, but 8 .*num_envs"),
        (lambda: Sampled(Discrete(next(sizes))), r"env 1 .*must be alike.*Discrete\(3\)"),
    ]:
        with pytest.raises(UsageError, match=message):
            SerialSampler(mistake)


@pytest.mark.parametrize(
    ("env_id", "unless_installed", "fix"),
    [
        ("Taxi-v3", None, "use `Taxi-v4`"),
        ("LunarLander-v2", None, "use `LunarLander-v3`"),
        ("HalfCheetah-v2", None, "current version is HalfCheetah-v5"),
        ("Taxy-v4", None, "Did you mean: `Taxi`"),
        ("./mine.py:Env-v0", None, "as `import` would"),
        ("nowhere:Env-v0", None, "no module 'nowhere'"),
        ("LunarLander-v3", "Box2D", r"gymnasium\[box2d\]"),
        ("HalfCheetah-v5", "mujoco", r"gymnasium\[mujoco\]"),
        ("ALE/Pong-v5", "ale_py", "pip install ale-py"),
        ("PongNoFrameskip-v4", "ale_py", "pip install ale-py"),
    ],
)
def test_a_bad_id_gets_one_line_with_the_fix(env_id, unless_installed, fix):
    if unless_installed and importlib.util.find_spec(unless_installed):
        pytest.skip(f"{unless_installed} is installed")
    with pytest.raises(UsageError, match=fix) as error:
        SerialSampler(env_id)
    assert "\n" not in str(error.value)


def test_an_id_registered_only_in_this_process_works_in_workers(make_sampler, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Here-v0", gymnasium.envs.registration.EnvSpec("Here-v0", Counter)
    )
    sampler = make_sampler("Here", env_args={"length": 9, "max_episode_steps": 2})
    assert {episode.length for episode in sampler.collect(ActorCriticAgent(sampler.spec)).episodes} == {2}
