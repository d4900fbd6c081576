import sys

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from rlkit import ActorCriticAgent, Demonstrations, UsageError, clone, evaluate, load_policy, record
from rlkit.agents.history import past_along
from rlkit.cli.main import main
from rlkit.errors import NotEnoughMemoryError
from tests.toys import ROOT, Counter, Masked, Orders, Remembers, Sampled, run, weights


def last_legal(observation, mask):
    return np.flatnonzero(mask)[-1]


def test_record_clone_and_go_on_from_the_command_line(capsys):
    teacher = "tests.experiments.test_cloning:last_legal"
    assert main(f"record {teacher} --env rlkit_envs:JobShop-v0 --episodes 20 --out demos".split()) == 0
    assert (
        main(["clone", "demos", "--out", "clone", "--epochs", "30", "--lr", "1e-2", "--agent.hidden", "16"])
        == 0
    )
    assert (
        main(
            [
                "train",
                "ppo",
                "--env",
                "rlkit_envs:JobShop-v0",
                "--init",
                "clone",
                "--steps",
                "1",
                "--run-dir",
                "run",
            ]
        )
        == 0
    )
    assert main(["eval", "clone", "--episodes", "1"]) == 0
    steps, policy = Demonstrations.load("demos").steps, load_policy("run")
    chosen = [policy.act(*pair) for pair in zip(steps.observation, steps.mask, strict=True)]
    assert len(chosen) == 20 * 36
    assert np.mean(chosen == steps.action) > 0.95
    for command in ("eval demos", "clone clone --out other", "clone demos --out clone"):
        assert main(command.split()) == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("not weights", "holds no demonstrations", "exists already"))


def test_values_are_fitted_in_ppos_scale():
    demonstrations = record(lambda _: 0, lambda: Counter(2), 70)
    agent = ActorCriticAgent(demonstrations.spec, seed=0)
    assert clone(agent, demonstrations, gamma=0.5, epochs=150, lr=1e-2)["value_loss"] < 1e-3
    # Both steps are worth 2, and the returns so far are 1 and 2.5.
    value = agent([torch.tensor([[30.0, 1]])])[1].item()
    assert value == pytest.approx(2 / np.sqrt((1 + 2.5**2) / 2), abs=0.05)


def test_the_commands_seed_decides_the_clone():
    record(last_legal, Masked, 5).save("demos")
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert main(f"clone demos --out {out} --epochs 1 --seed {seed}".split()) == 0
    a, b, c = (weights(load_policy(out).agent).tolist() for out in "abc")
    assert a == b != c


def test_a_recurrent_agent_clones_a_teacher_with_memory():
    def env():
        return gymnasium.make("rlkit_envs:Recall-v0", length=2)

    demonstrations = record(Remembers, env, 100)
    clone(agent := ActorCriticAgent(demonstrations.spec, recurrent="lstm", seed=0), demonstrations, lr=1e-2)
    assert evaluate(agent, env, 20, seed=999).return_mean == 1


def test_structured_actions_and_conditional_masks_are_kept():
    record("random", Orders, 5).save("demos")
    demonstrations = Demonstrations.load("demos")
    assert demonstrations.steps.mask.shape[1] == 3 * 4 + 3
    assert -9 < clone(ActorCriticAgent(demonstrations.spec), demonstrations, epochs=1)["log_prob"] < 0


def test_a_teacher_that_ignores_its_mask_is_refused():
    demonstrations = record(last_legal, Masked, 5)
    demonstrations.steps.action[:] = 0
    with pytest.raises(UsageError, match="actions are illegal"):
        clone(ActorCriticAgent(demonstrations.spec), demonstrations)


def test_a_truncated_episode_keeps_its_final_observation_in_a_row_that_is_not_valid():
    record(lambda _: 1, lambda: Counter(2, truncate=True), 2).save("demos")
    demonstrations = Demonstrations.load("demos")
    steps = demonstrations.steps
    assert steps.observation.tolist() == [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1], [2, 2]]
    flags = [steps[name].tolist() for name in ("first", "valid", "truncated", "terminated", "reward")]
    assert flags == [2 * each for each in ([1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 2, 0])]
    assert demonstrations.n_steps == 4


def test_an_episode_that_is_cut_counts_as_truncated_and_has_its_last_mask():
    steps = record(last_legal, lambda: Masked(length=99), 1, step_limit=2).steps
    longer = record(last_legal, lambda: Masked(length=99), 1, step_limit=3).steps
    assert steps.truncated.tolist() == [False, True, False]
    assert steps.mask.tolist() == longer.mask[:3].tolist()


class Treadmill(gymnasium.Env):
    """Always the same observation, and a reward of 1."""

    action_space = gymnasium.spaces.Discrete(2, start=3)

    def __init__(self, length=1, terminates=False, shape=(1,)):
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.length, self.terminates, self.seen = length, terminates, np.ones(shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.seen, {}

    def step(self, action):
        self.t += 1
        return self.seen, 1.0, self.terminates and self.t == self.length, self.t == self.length, {}


@pytest.mark.parametrize(("terminates", "worth"), [(False, 2), (True, 1)])
def test_the_value_is_bootstrapped_after_a_truncation_alone(terminates, worth):
    demonstrations = record("random", lambda: Treadmill(terminates=terminates), 8)
    clone(
        agent := ActorCriticAgent(demonstrations.spec, seed=0), demonstrations, gamma=0.5, epochs=200, lr=0.05
    )
    # The scale is 1, and 1 + 0.5 + 0.25 + ... is 2.
    assert agent([torch.ones(1, 1)])[1].item() == pytest.approx(worth, abs=0.02)


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_batch_norm_learns_from_the_real_steps_alone(recurrent):
    demonstrations = record(lambda _: 0, lambda: Counter(3, truncate=True), 5)
    norm = nn.BatchNorm1d(2, momentum=None)
    clone(ActorCriticAgent(demonstrations.spec, encoder=norm, recurrent=recurrent), demonstrations, epochs=2)
    assert norm.running_mean.tolist() == pytest.approx([3, 1])  # of episodes 1 to 5, and steps 0 to 2
    assert not norm.training


def test_dropout_is_on_in_cloning_and_follows_the_seed():
    demonstrations = record(last_legal, Masked, 5)

    def cloned(rate):
        agent = ActorCriticAgent(demonstrations.spec, encoder=nn.Dropout(rate), seed=0)
        clone(agent, demonstrations, epochs=2)
        return weights(agent).tolist()

    assert cloned(0.5) == cloned(0.5) != cloned(0)


def test_a_recurrent_agent_bootstraps_from_its_memory_at_the_final_observation():
    demonstrations = record(lambda _: 4, Treadmill, 3)
    agent = ActorCriticAgent(demonstrations.spec, recurrent="gru", previous_action=True, seed=0)
    loss = clone(agent, demonstrations, gamma=0.5, epochs=1, lr=0)["value_loss"]
    state, first = np.zeros((1, agent.state_size), np.float32), np.array([[True], [False]])
    past = past_along(agent, state, first, np.array([[4]]), np.ones((1, 1), np.float32))
    start, final = agent([torch.ones(2, 1)], None, past)[1].tolist()
    assert start != final
    assert loss == pytest.approx((1 + 0.5 * final - start) ** 2, rel=1e-5)


@pytest.mark.parametrize(
    ("episodes", "most_played", "advice"), [(1e12, 0, "far fewer"), (1e5, 3000, r"at most [\d,]+")]
)
def test_a_recording_that_cannot_fit_is_refused_early(episodes, most_played, advice):
    played = []

    def policy(_):
        played.append(True)
        return 3

    # The second case is 1 TB, though only 1 GB at one step an episode.
    with pytest.raises(NotEnoughMemoryError, match=f"Record {advice} episodes"):
        record(policy, lambda: Treadmill(1000, shape=(10_000,)), episodes)
    assert len(played) <= most_played


MEASURED = """
import re, sys, rlkit
from pathlib import Path
from tests.experiments.test_cloning import Treadmill

def mib(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

before = mib("VmRSS")
if sys.argv[1] == "record":
    rlkit.record("random", lambda: Treadmill(100, shape=(30_000,)), 100).save(sys.argv[2])
else:
    demonstrations = rlkit.Demonstrations.load(sys.argv[2])
    agent = rlkit.ActorCriticAgent(demonstrations.spec, hidden=[1])
    rlkit.clone(agent, demonstrations, epochs=1, minibatch_size=32)
print(mib("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_steps_are_held_once(tmp_path):
    for command in ("record", "clone"):
        result = run([sys.executable, "-c", MEASURED, command, tmp_path / "demos"], ROOT)
        assert result.returncode == 0, result.stderr
        assert float(result.stdout) < 1.25 * (10_100 * 30_000 / 2**20) + 50


@pytest.mark.parametrize(("bound", "radius"), [(2, 2), (1000, 1.5)])
def test_loose_bounds_are_narrowed_to_the_demonstrations(bound, radius):
    def env():
        return Sampled(action_space=gymnasium.spaces.Box(-bound, bound, (2,)))

    demonstrations = record(lambda observation: [-1, 0], env, 2, step_limit=5)
    clone(agent := ActorCriticAgent(demonstrations.spec, seed=0), demonstrations, epochs=1)
    assert agent.distribution.bounds.radius.tolist() == pytest.approx([radius, radius])
