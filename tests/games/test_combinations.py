"""Games together with sets, steering, export, recording and step limits."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from pettingzoo import ParallelEnv

import rlkit
from rlkit import evaluate, load_policy, train
from rlkit.capture.onnx_runtime import import_onnxruntime
from rlkit.errors import RlkitWarning
from tests.games.toys import TIC_TAC_TOE, Relay, Scripted

SMALL = {"n_envs": 2, "horizon": 7, "seed": 0, "quiet": True, "algo": {"lr": 1e-3, "epochs": 2}}
PICKS = {"agent": {"candidates": "jobs"}}


class Crew(ParallelEnv):
    """For three steps, each of two agents picks one of `size` jobs and gains its value. They share notes."""

    def __init__(self, size=4, n_notes=2):
        self.possible_agents, self.metadata, self.size, self.n_notes = ["a", "b"], {}, size, n_notes

    def observation_space(self, agent):
        return Dict(jobs=Box(0, 1, (self.size, 1)), notes=Sequence(Box(0, 1, (1,)), stack=True))

    def action_space(self, agent):
        return Discrete(self.size)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.generator = ["a", "b"], 0, np.random.default_rng(seed)
        return self._look(), {}

    def step(self, actions):
        rewards, self.time = {agent: self.jobs[action, 0] for agent, action in actions.items()}, self.time + 1
        observations, self.agents = self._look(), self.agents * (self.time < 3)
        return observations, rewards, dict.fromkeys(actions, self.time == 3), {}, {}

    def state(self):
        return np.array([self.time], np.float32)

    def _look(self):
        self.jobs, notes = (self.generator.random((n, 1), np.float32) for n in (self.size, self.n_notes))
        return {agent: {"jobs": self.jobs, "notes": notes} for agent in self.agents}


class Banning(Scripted):
    """Its mask comes from a method, and forbids the action `banned`."""

    banned = 0

    def action_masks(self):
        return np.arange(3) != self.banned

    def step(self, action):
        assert action != self.banned
        self.infos[self.agent_selection] = {"action_mask": np.ones(3)}
        super().step(action)
        self._inform()

    def _inform(self):
        self.infos = {agent: {} for agent in self.agents}


class Exits(ParallelEnv):
    """Each step costs 1, until an agent leaves by playing 1. An agent observes its own number."""

    def __init__(self):
        self.possible_agents, self.metadata = [0, 1], {}

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return {0: 0, 1: 1}, {}

    def step(self, actions):
        self.agents = [agent for agent, action in actions.items() if not action]
        return {agent: agent for agent in actions}, dict.fromkeys(actions, -1), dict(actions), {}, {}


@pytest.mark.parametrize("critic_state", [False, True])
def test_teammates_play_at_other_sizes(critic_state):
    run = train("ppo", env=Crew, max_items=2, critic_state=critic_state, iterations=2, **SMALL, **PICKS)
    policy, large = load_policy(run), {"size": 9, "n_notes": 5}
    result, expected = evaluate(policy, Crew, 1, seed=5, env_args=large, opponent="self"), 0
    observations, _ = (env := Crew(**large)).reset(seed=5)
    while env.agents:
        observations, rewards, *_ = env.step(
            {agent: policy.act(each) for agent, each in observations.items()}
        )
        expected += sum(rewards.values()) / 2
    assert result.returns == pytest.approx([expected])


def test_a_league_follows_a_curriculum_and_is_evaluated_at_a_third_size():
    options = {"stages": [{"env_args": {"size": 2}, "steps": 30}], "eval_env_args": {"size": 7}}
    options |= {"opponent": "league", "eval_opponent": "self", "eval_every_steps": 50, "eval_episodes": 2}
    rows = []
    options["callbacks"] = [lambda runner, batch, row: rows.append((batch.observation["jobs"].shape[2], row))]
    train("ppo", env=Crew, max_items=2, iterations=6, **options, **SMALL, **PICKS)
    assert {size for size, _ in rows} == {2, 4}
    assert any("eval_return_mean" in row for _, row in rows)


def test_set_attr_reaches_the_mask_at_once_and_resumes_exactly():
    def steer(runner, batch, row):
        runner.sampler.set_attr("banned", row["iteration"] % 3)
        runner.sampler.set_attr("bonus", row["iteration"])

    train("ppo", "whole", env=Banning, iterations=9, callbacks=[steer], **SMALL)
    train("ppo", "parts", env=Banning, iterations=4, callbacks=[steer], **SMALL)
    with warnings.catch_warnings(action="error", category=RlkitWarning):
        train("ppo", "parts", resume=True, iterations=9, callbacks=[steer], quiet=True)
    whole, parts = (load_policy(run).agent.parameters() for run in ("whole", "parts"))
    assert all(map(torch.equal, whole, parts))


def test_the_value_of_a_critic_with_a_state_is_exported():
    policy = load_policy(train("ppo", env=Relay, critic_state=True, iterations=1, **SMALL))
    rlkit.export_onnx(policy, "policy.onnx", outputs=["action", "value"])
    inputs = {"observation": np.ones((1, 2), np.float32), "state": np.zeros((1, 2), np.float32)}
    session = import_onnxruntime().InferenceSession("policy.onnx")
    (value,) = session.run(["value"], {f"observation.{key}": each for key, each in inputs.items()})
    assert value == pytest.approx(policy.values(inputs), rel=1e-4)


def test_the_step_limit_cuts_a_teammate_that_never_leaves():
    options = {"seed": 0, "opponent": "self", "step_limit": 10}
    result = evaluate(lambda observation: 1 - observation, Exits, 2, **options)
    # From either seat: the first agent has paid for one step, and its teammate for ten.
    assert (result.returns, result.cut) == ([-5.5, -5.5], [True, True])
    assert rlkit.record(lambda observation: 1 - observation, Exits, 1, **options).steps.terminated[0]


def test_a_recording_has_its_seats_own_rewards():
    steps = rlkit.record(lambda observation: 0, Relay, 6, seed=0, opponent="self").steps
    # All who are still in the game gain 1 each if the secret is 0, which it is in every other game.
    assert steps.reward[steps.valid].tolist() == [3, 3, *[0] * 3, 3, 3, 2, 1, 0, 0, 3, 3, 2, *[0] * 4]


def test_agents_that_vanish_without_their_last_rewards_are_refused():
    class Sloppy(Scripted):
        def step(self, action):
            super().step(action)
            self.agents = self.agents * (self.move < 2)

    with pytest.raises(rlkit.RlkitError, match="vanished before their last turns"):
        evaluate("random", Sloppy, 1, opponent="self", env_args={"script": [(0, [1, 1, 1], {})] * 3})


def test_a_league_resumes_smaller_and_a_run_starts_from_a_path():
    league = {"opponent": "league", "league_size": 4, "league_every_steps": 10}
    run, rows = train("ppo", env=TIC_TAC_TOE, iterations=5, **league, **SMALL), []
    options = {"league_size": 2, "callbacks": [lambda runner, batch, row: rows.append(row)]}
    train("ppo", run, resume=True, iterations=7, quiet=True, **options)
    assert [row["league_members"] for row in rows] == [2, 2]
    assert train("ppo", env=TIC_TAC_TOE, init=run, iterations=1, **SMALL).exists()
