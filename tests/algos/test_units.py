"""Default settings learn one task, whatever the units of its observations, rewards and actions."""

import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rlkit
from rlkit.algos import ALGORITHMS
from rlkit.algos.action_range import share_explained
from rlkit.algos.normalization import normalizers
from rlkit.algos.reward_statistics import RewardSize
from rlkit.cli.main import main

SIDE = 36


class Signal(gymnasium.Env):
    """The first observed value, from -1 to 1, says what to do. The second is noise, far from 0.

    As an image, the signal is the brightness of the upper half.
    """

    def __init__(self, observed=1.0, other=1.0, pay=1.0, useful=None, bounds=None, pixels=None):
        self.observed, self.other, self.pay, self.useful = observed, other, pay, useful
        self.observation_space = Box(-np.inf, np.inf, (2,)) if pixels is None else pixels
        self.action_space = Discrete(2) if useful is None else Box(*(bounds or useful), (1,))

    def look(self):
        self.signal, noise = self.np_random.uniform(-1, 1, 2)
        if self.observation_space.shape == (2,):
            return np.array([self.observed * self.signal, self.other * (1 + noise / 10)], np.float32)
        image = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        image[:, : SIDE // 2] = self.observed * (self.signal > 0)
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        if self.useful is None:
            score = float(action == (self.signal > 0))
        else:
            low, high = self.useful
            score = 1 - abs(2 * (float(action[0]) - low) / (high - low) - 1 - self.signal)
        self.time += 1
        return self.look(), score * self.pay, self.time == 4, False, {}


STEPS = {"ppo": 18_000, "a2c": 30_000, "dqn": 3_000, "r2d1": 4_000, "sac": 1_500, "td3": 1_500, "ddpg": 1_500}
WITH_BOXES = "ppo", "a2c", "sac", "td3", "ddpg"


def trained(algorithm, steps, agent=None, algo=None, kind=rlkit.SerialSampler, **env_args):
    """With the batch that the command line gives it. Capture would take longer than these runs do."""
    made, defaults = ALGORITHMS[algorithm], ALGORITHMS[algorithm].run_defaults(steps)
    sizes = {name: defaults[name] for name in ("n_envs", "horizon") if name in defaults}
    with kind(Signal, env_args=env_args, seed=0, **sizes) as sampler:
        agent = made.Agent(sampler.spec, seed=0, **defaults.get("agent", {}) | (agent or {}))
        algo = made(agent, planned_steps=steps, compile=False, **algo or {})
        while algo.steps < steps:
            stats = algo.update(sampler.collect(agent))
    return agent, stats


def share_of_best(algorithm, steps=None, agent=None, **env_args):
    """A constant action gets a half."""
    agent, _ = trained(algorithm, steps or STEPS[algorithm], agent, **env_args)
    played = rlkit.evaluate(rlkit.Policy(agent), lambda: Signal(**env_args), 50)
    return played.return_mean / 4 / env_args.get("pay", 1)


def in_units(algorithm, observed, other, pay, action):
    useful = {"useful": (-action, action)} if algorithm in WITH_BOXES else {}
    return {"observed": observed, "other": other, "pay": pay} | useful


@pytest.mark.parametrize("algorithm", STEPS)
def test_a_change_of_units_changes_nothing(algorithm):
    """Powers of two scale floats exactly, so the weights must be the very same."""
    weights = []
    for units in (
        (1, 1, 1, 1),
        (2.0**-40, 2.0**40, 2.0**-30, 2.0**12),
        (2.0**40, 2.0**-40, 2.0**30, 2.0**-12),
    ):
        agent, _ = trained(algorithm, 2_100 if algorithm == "ppo" else 1_100, **in_units(algorithm, *units))
        weights.append(torch.nn.utils.parameters_to_vector(agent.parameters()))
    assert not torch.equal(
        weights[0],
        torch.nn.utils.parameters_to_vector(
            trained(algorithm, 1, **in_units(algorithm, 1, 1, 1, 1))[0].parameters()
        ),
    )
    assert torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("algorithm", ["ppo", "r2d1"])
def test_the_previous_step_has_no_units_either(algorithm):
    memory = {"recurrent": "gru", "previous_action": True, "previous_reward": True}
    plain, scaled = (
        trained(algorithm, 1_100, memory, **in_units(algorithm, 1, 1, *units))[0]
        for units in ((1, 1), (2.0**-30, 2.0**12))
    )
    assert all(map(torch.equal, plain.parameters(), scaled.parameters()))


@pytest.mark.parametrize("algorithm", STEPS)
def test_it_learns_in_awkward_units(algorithm):
    assert share_of_best(algorithm, **in_units(algorithm, 1e-8, 1e5, 1e-4, 300)) > 0.8


@pytest.mark.parametrize(
    ("algorithm", "bounds", "useful"),
    [
        ("ppo", (-100, 100), (-1, 1)),
        ("ppo", (0, 1), (0, 1e-3)),
        ("a2c", (-1e4, 1e4), (-1, 1)),
        ("sac", (-100, 100), (-1, 1)),
        ("td3", (0, 100), (0, 1)),
        ("ddpg", (-1, 30), (-0.1, 0.1)),
    ],
)
def test_it_learns_within_loose_bounds(algorithm, bounds, useful):
    assert share_of_best(algorithm, STEPS[algorithm] * 2, bounds=bounds, useful=useful) > 0.8


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize(
    ("high", "dtype", "brightness"),
    [(255, np.uint8, 1), (6e4, np.float32, 1e-3), (1, np.float32, 1e5), (np.inf, np.float32, 1e-9)],
)
def test_it_learns_from_pixels_of_any_size(algorithm, high, dtype, brightness):
    pixels = Box(0, high, (1, SIDE, SIDE), dtype)
    options = {"agent": {"cnn": "small"}, "pixels": pixels, "observed": brightness}
    assert share_of_best(algorithm, 2_000, **options) > 0.9


class CostlySearch(Signal):
    """Acting costs, and nothing else has been found yet."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay - 1 - float(action[0]) ** 2, *rest


def reaches(env, updates, **env_args):
    with rlkit.SerialSampler(env, 2, 128, env_args=env_args, seed=0) as sampler:
        agent = rlkit.ActorCriticAgent(sampler.spec, seed=0)
        algo = rlkit.PPO(agent, epochs=1)
        return [algo.update(sampler.collect(agent))["action_range"] for _ in range(updates)]


def test_tight_bounds_stay():
    assert reaches(Signal, 3, useful=(-50, 50)) == [1, 1, 1]


def test_the_range_comes_back_if_only_a_cost_shows():
    assert reaches(CostlySearch, 15, useful=(-1, 1)) == pytest.approx([*3.0 ** -np.arange(1, 13), 1, 1, 1])


def test_the_range_comes_back_if_a_time_penalty_rounds_the_cost_away():
    seen = reaches(CostlySearch, 10, useful=(-1, 1), pay=0)
    assert min(seen) < 0.01
    assert seen[-1] == 1


def test_only_the_loose_part_of_a_mixed_action_narrows_and_workers_follow():
    class Several(Signal):
        def __init__(self):
            super().__init__(useful=(-1, 1))
            self.action_space = Dict(a=Box(-1, 1, (2,)), b=Discrete(3), c=Box(-90, 90, (1,)))

        def step(self, action):
            return super().step(action["c"])

    with rlkit.CpuSampler(Several, workers=1, seed=0) as sampler:
        agent = rlkit.ActorCriticAgent(sampler.spec, seed=0)
        algo = rlkit.PPO(agent, epochs=1)
        for _ in range(6):
            algo.update(batch := sampler.collect(agent))
        assert batch.action["c"].std() < 4
    assert agent.distribution.continuous.bounds.radius[:2].tolist() == [1, 1]


def test_whole_numbers_keep_some_to_choose_from():
    class Whole(CostlySearch):
        def __init__(self, bound):
            super().__init__(useful=(-1, 1))
            self.action_space = Box(-bound, bound, (1,), np.int64)

    assert reaches(Whole, 2, bound=2) == [1, 1]
    assert reaches(Whole, 5, bound=20)[-1] == pytest.approx(1 / 9)


def test_the_target_network_sees_the_same_previous_reward():
    with rlkit.SerialSampler(Signal, 2, 16, seed=0) as sampler:
        agent = rlkit.QAgent(sampler.spec, recurrent="gru", previous_reward=True)
        algo = rlkit.R2D1(agent, learning_starts=0, burn_in=0)
        for _ in range(3):
            algo.update(sampler.collect(agent))
    ours, theirs = (network.memory.previous.normalizer for network in (agent, algo.target))
    assert (theirs.count, theirs.mean) == (96, ours.mean)


def test_a_clone_learns_from_the_previous_reward():
    demonstrations = rlkit.record(lambda observation, mask=None: 1, Signal, 8)
    agent = rlkit.ActorCriticAgent(demonstrations.spec, recurrent="gru", previous_reward=True)
    rlkit.clone(agent, demonstrations, epochs=1)
    assert [each.count for each in normalizers(agent)] == [32, 32]


@pytest.mark.parametrize(("flag", "value"), [("normalize-rewards", True), ("no-normalize-rewards", False)])
def test_an_automatic_switch_has_a_pair_of_flags(flag, value):
    assert main(f"train dqn --env CartPole-v1 --steps 1 --algo.{flag} --run-dir run".split()) == 0
    assert tomllib.loads(Path("run/config.toml").read_text())["algo"]["normalize_rewards"] is value


def test_a_narrowed_range_widens_when_the_policy_needs_more():
    with rlkit.SerialSampler(
        Signal, 2, 128, env_args={"useful": (-1, 1), "bounds": (-9, 9)}, seed=0
    ) as sampler:
        agent = rlkit.ActorCriticAgent(sampler.spec, distribution="beta", seed=0)
        algo = rlkit.PPO(agent, lr=0)
        narrowed = [algo.update(sampler.collect(agent))["action_range"] for _ in range(4)][-1]
        agent.model.policy.layers[-1].bias.data[0] = 100
        assert narrowed < 0.5
        assert algo.update(sampler.collect(agent))["action_range"] == pytest.approx(1.05 * narrowed)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_batches_from_before_a_narrowing_do_not_narrow_it_further(algorithm):
    loose = {"useful": (-1, 1), "bounds": (-100, 100)}
    _, stats = trained(algorithm, {"ppo": 12_000, "sac": 1_600}[algorithm], kind=rlkit.AsyncSampler, **loose)
    assert 1 < 100 * stats["action_range"] < 4


@pytest.mark.parametrize("algorithm", ["ppo", "td3"])
def test_a_run_resumes_in_the_middle_of_the_search(algorithm, tmp_path):
    def run(folder, *lengths):
        for number, steps in enumerate(lengths):
            env_args = {"useful": (-1, 1), "bounds": (-20, 20)}
            with rlkit.SerialSampler(Signal, 2, 50, env_args=env_args, seed=0) as sampler:
                agent = ALGORITHMS[algorithm].Agent(sampler.spec, seed=0, hidden=[8])
                algo = ALGORITHMS[algorithm](agent)
                rlkit.Runner(sampler, agent, algo, tmp_path / folder, resume=bool(number), quiet=True).train(
                    steps
                )
        return rlkit.load_policy(tmp_path / folder).agent.state_dict()

    whole, broken = run("whole", 1_200), run("broken", 400, 1_200)
    assert all(torch.equal(whole[name], broken[name]) for name in whole)
    assert next(tensor for name, tensor in whole.items() if name.endswith("radius")) < 4


def test_trained_weights_keep_their_range_and_their_raw_inputs(tmp_path):
    env_args = {"useful": (-1, 1), "bounds": (-100, 100), "observed": 5.0}
    with rlkit.SerialSampler(Signal, 2, 256, env_args=env_args, seed=0) as sampler:
        agent = rlkit.ActorCriticAgent(sampler.spec)
        algo = rlkit.PPO(agent, scale_actions=False, normalize_observations=False, epochs=1)
        rlkit.Runner(sampler, agent, algo, tmp_path, quiet=True).train(1)
        agent = rlkit.ActorCriticAgent(sampler.spec)
        algo = rlkit.PPO(agent, epochs=1)
        rlkit.load_weights(agent, tmp_path)
        assert algo.update(sampler.collect(agent))["action_range"] == 1
    assert agent.inputs[0](torch.tensor([[50.0, 3.0]])).tolist() == [[50, 3]]


def test_an_algo_that_does_not_normalize_takes_over_an_untrained_agent():
    with rlkit.SerialSampler(Signal) as sampler:
        agent, raw = rlkit.ActorCriticAgent(sampler.spec), torch.tensor([[50.0, 3.0]])
    rlkit.PPO(agent)
    assert agent.inputs[0](raw).tolist() == [[0, 0]]
    rlkit.PPO(agent, normalize_observations=False)
    assert agent.inputs[0](raw).tolist() == [[50, 3]]


def test_the_policy_stays_open_until_it_finds_a_reward():
    assert trained("ppo", 20_000, pay=0.0)[1]["entropy"] > 0.68  # the most is 0.693


def test_values_are_logged_in_the_envs_units():
    stats = [trained("dqn", 1_100, pay=pay)[1] for pay in (1, 2.0**20)]
    assert stats[1]["q_mean"] == 2.0**20 * stats[0]["q_mean"] != 0


@pytest.mark.parametrize(
    ("kind", "agent", "settings"),
    [
        (rlkit.DQN, {}, {"clip_rewards": True}),
        (rlkit.DQN, {}, {"huber_delta": 5}),
        (rlkit.DQN, {"categorical": True, "value_range": (0, 4)}, {}),
        (rlkit.SAC, {}, {"tune_temperature": False}),
    ],
)
def test_a_setting_in_the_rewards_units_keeps_them(kind, agent, settings):
    with rlkit.SerialSampler(Signal, env_args={"useful": (-1, 1) if kind is rlkit.SAC else None}) as sampler:
        assert kind(kind.Agent(sampler.spec)).settings.normalize_rewards
        assert not kind(kind.Agent(sampler.spec, **agent), **settings).settings.normalize_rewards


def test_the_size_of_rewards_leaves_out_zeros_and_invalid_rows():
    size = RewardSize()
    size.add(np.zeros((2, 2), np.float32), np.ones((2, 2), bool))
    assert size.mean == 1
    size.add(np.array([[0, -6], [2, 99]], np.float32), np.array([[True, True], [True, False]]))
    assert size.mean == 4


def test_share_explained():
    causes = np.array([[1.0, 1, 1, 5], [1, -1, -1, 5], [-1, 1, -1, 5], [-1, -1, 1, 5]])
    effect = causes @ [2, 1, -1, 3]  # variances of 4, 1 and 1, of which the last lowers it
    assert share_explained(causes, effect) == pytest.approx([4 / 6, 1 / 6, 0, 0])
