"""Episodes that do not end, and counts of episodes that cannot fit."""

import csv
import json
import math
import warnings
from pathlib import Path

import gymnasium
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

from rlkit import NotEnoughMemoryError, Runner, compare, evaluate
from rlkit.cli.main import main
from rlkit.errors import RlkitWarning
from rlkit.evaluation.step_limits import StepLimit
from rlkit.runners.evaluator import Evaluator, without_stalled_evaluation
from tests.toys import Counter, parts

ENDLESS = 10**9


def zero(_):
    return 0


class Lock(gymnasium.Env):
    """Opens, at a cost, once both keys have been pressed. Sampling does that, and no greedy policy."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.pressed = set()
        return 0, {}

    def step(self, action):
        self.pressed.add(int(action))
        return 0, -float(len(self.pressed) == 2), len(self.pressed) == 2, False, {}


gymnasium.register("Lock-v0", Lock)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_episode_is_cut_only_if_it_has_not_ended_at_the_limit(workers):
    class AsLongAsItsSeed(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = seed
            return super().reset(seed=seed)

    cuts = []
    result = evaluate(zero, AsLongAsItsSeed, 3, seed=3, step_limit=4, workers=workers, on_cut=cuts.append)
    assert (result.returns, result.lengths, result.cut) == ([6, 10, 10], [3, 4, 4], [False, False, True])
    assert (result.cut_episodes, cuts) == (1, [4])


def test_to_on_step_a_cut_is_a_truncation():
    steps = []
    evaluate(zero, lambda: Counter(ENDLESS), 1, step_limit=3, on_step=lambda _, step: steps.append(step))
    assert [(step["terminated"], step["truncated"]) for step in steps] == [(0, 0), (0, 0), (0, 1)]


@pytest.mark.parametrize(
    ("make", "longest", "limit"),
    [
        (Counter, None, 100_000),
        (Counter, 20, 5_000),
        (Counter, 800, 8_000),
        (Counter, 50_000, 110_000),
        (lambda: TransformReward(TimeLimit(Counter(), 200_000), float), None, 200_000),
        (lambda: gymnasium.make("CartPole-v1", max_episode_steps=7_000), 20, 7_000),
        (lambda: gymnasium.vector.SyncVectorEnv([lambda: TimeLimit(Counter(), 7_000)]), 20, 7_000),
        (lambda: gymnasium.make_vec("CartPole-v1", max_episode_steps=7_000), 20, 7_000),
        (lambda: gymnasium.make("ale_py:ALE/Pong-v5"), 20, 108_000),
    ],
)
def test_the_default_limit(make, longest, limit):
    assert StepLimit(None, longest).for_env(make()) == limit


@pytest.mark.parametrize("vector", [gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_a_vector_env_of_one_keeps_its_time_limit(vector):
    result = evaluate(
        zero, lambda: vector([lambda: TimeLimit(Counter(ENDLESS), 5_001)]), 1, longest_episode=20
    )
    assert (result.lengths, result.cut) == ([5_001], [False])


def test_a_comparison_has_one_limit_and_warns_once():
    def trained(_):
        return 0

    trained.longest_episode = 600
    with pytest.warns(RlkitWarning, match="after 6,000 steps.*--step-limit") as caught:
        result = compare({"rule": zero, "trained": trained}, Lock, 2)
    assert len(caught) == 1
    assert [(each["length_mean"], each["cut_episodes"]) for each in result["policies"].values()] == [
        (6000, 2)
    ] * 2


def test_training_goes_on_and_says_so_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        Runner(*parts(Lock), "run", eval_every_steps=64, eval_episodes=1, quiet=True).train(steps=128)
    assert ["--eval-step-limit" in str(warning.message) for warning in caught] == [True]
    rows = csv.DictReader(Path("run/progress.csv").read_text().splitlines())
    assert [(row["eval_return_mean"], row["eval_cut_episodes"]) for row in rows] == [("0", "1")] * 2


@pytest.mark.parametrize(
    ("env", "judged"),
    [
        (Lock, math.nan),  # 0 would beat the -1 of every policy that opens it
        (lambda: Counter(12), 55),  # still gaining
        (lambda: TransformReward(Counter(ENDLESS), lambda _: -1), -10),  # the task has no ends
    ],
)
def test_an_evaluation_that_stalls_is_not_judged(env, judged):
    sampler, agent, _ = parts(env)
    evaluator = Evaluator(sampler, agent, every_steps=1, episodes=2, step_limit=10)
    sampler.collect(agent)
    row = without_stalled_evaluation(evaluator.figures())
    assert (row["eval_return_mean"], row["eval_cut_episodes"]) == (pytest.approx(judged, nan_ok=True), 2)


def test_the_commands_take_a_limit_and_count_the_cuts(capsys):
    def out(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    out("train ppo --env Lock-v0 --iterations 1 --run-dir run")
    result = json.loads(out("eval run --episodes 2 --step-limit 7 --json"))
    assert (result["lengths"], result["cut"], result["cut_episodes"]) == ([7, 7], [True, True], 2)
    assert "2 episodes (2 cut)" in out("eval run --episodes 2 --step-limit 7")
    out("compare run random --episodes 2 --step-limit 50 --out compared")
    policies = json.loads(Path("compared/results.json").read_text())["policies"]
    assert [figures["cut_episodes"] for figures in policies.values()] == [2, 0]
    out("train ppo --env CartPole-v1 --iterations 1 --run-dir pole")
    assert "return 3.00, cut after 3 steps" in out("play pole --step-limit 3 --out pole.gif")


@pytest.mark.parametrize(
    "start",
    [
        lambda: evaluate(zero, Counter, 1e12),
        lambda: compare({"zero": zero}, Counter, 1e12),
        lambda: Runner(*parts(Counter), eval_every_steps=10**9, eval_episodes=1e12).train(iterations=1),
    ],
)
def test_an_absurd_count_of_episodes_is_refused(start):
    with pytest.raises(NotEnoughMemoryError, match=r"episodes\) to at most"):
        start()
