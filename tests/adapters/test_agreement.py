"""One env gives the same results alone and inside any kind of vector env."""

from functools import cache, partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from rlkit import ActorCriticAgent, Case, SerialSampler, compare, evaluate, record
from rlkit.buffers import leaves


class Wanderer(gymnasium.Env):
    """Ends at random, either way, with an info whose keys and types come and go. It reuses its array.

    Only one action is ever legal, so its path depends on its seed alone.
    """

    metadata = {"duration_key": "time", "render_modes": []}  # noqa: RUF012

    def __init__(self, reuses=True):
        self.observation_space = Dict(place=Box(-1, 1, (2,)), die=Discrete(6))
        self.action_space, self.place, self.reuses = Discrete(5), np.zeros(2, np.float32), reuses

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pay = (options or {}).get("pay", 1)
        observation, info = self.look()
        return observation, info | {"level": 3, "time": 99}

    def step(self, action):
        assert self.mask[action]
        (observation, info), draw = self.look(), self.np_random.random(5)
        info |= {"time": 2 if draw[0] < 0.5 else 0.25, "deep": {"score": 1 if draw[1] < 0.5 else 1.5}}
        info |= {"success": True} if draw[2] < 0.5 else {"note": "lost" if draw[3] < 0.5 else 7}
        return observation, self.pay * (action + 0.5), draw[4] < 0.15, draw[4] > 0.7, info

    def look(self):
        self.place = self.place if self.reuses else self.place.copy()
        self.place[:] = self.np_random.uniform(-1, 1, 2)
        self.mask = np.arange(5) == self.np_random.integers(5)
        return {"place": self.place, "die": self.np_random.integers(6)}, {"action_mask": self.mask}


class InTensors(VectorWrapper):
    def reset(self, **options):
        return self.converted(self.env.reset(**options))

    def step(self, actions):
        return self.converted(self.env.step(actions))

    def converted(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.converted, value))
        if isinstance(value, dict):
            return {key: self.converted(part) for key, part in value.items()}
        if value.dtype == object:
            return value
        return torch.tensor(value, requires_grad=value.dtype.kind == "f")


def sync(mode, wrapper=VectorWrapper):
    return lambda num_envs: wrapper(SyncVectorEnv([Wanderer] * num_envs, autoreset_mode=mode, copy=False))


def in_processes(mode, **options):
    make = partial(Wanderer, reuses=False)  # gymnasium's worker keeps no copy of a final observation
    return lambda num_envs: AsyncVectorEnv([make] * num_envs, autoreset_mode=mode, context="fork", **options)


def vec_env(num_envs):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

    return VecCheckNan(DummyVecEnv([partial(Wanderer, reuses=False)] * num_envs))  # nor does this


KINDS = {
    "next step": sync("NextStep"),
    "same step": sync("SameStep"),
    "next step, tensors": sync("NextStep", InTensors),
    "same step, tensors": sync("SameStep", InTensors),
    "same step, list of infos": sync("SameStep", DictInfoToList),
    "next step, processes": in_processes("NextStep", shared_memory=False),
    "same step, processes": in_processes("SameStep"),
    "next step, one": lambda: sync("NextStep")(1),
    "same step, one": lambda: sync("SameStep")(1),
    "VecEnv": vec_env,
    "VecEnv, one": lambda: vec_env(1),
}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def in_training(sampler, enough=30):
    """For each env: its first transitions, and its first episodes."""
    agent, found = ActorCriticAgent(sampler.spec), [[] for _ in range(sampler.n_envs)]
    episodes, last = [[] for _ in found], None
    while min(map(len, found)) < enough:
        batch = sampler.collect(agent)
        assert last is None or (batch.observation.place[0] == last).all()
        last = batch.observation.place[-1].copy()
        assert not (batch.truncated[:-1] & batch.valid[1:]).any()
        for row, env in np.argwhere(batch.valid):
            rows = slice(row, row + 1 + (not batch.terminated[row, env]))  # with the successor, if it counts
            seen = [field[rows, env].tolist() for field in (*leaves(batch.observation), batch.mask)]
            fields = (
                batch.first,
                batch.action,
                batch.reward,
                batch.duration,
                batch.terminated,
                batch.truncated,
            )
            found[env].append((seen, [field[row, env] for field in fields]))
            assert batch.log_prob is None or batch.log_prob[row, env] == 0
        for episode in batch.episodes:
            assert (batch.terminated | batch.truncated)[episode.row, episode.env]
            episodes[episode.env].append((episode.total_reward, episode.length, plain(episode.info)))
    return [column[:enough] for column in found], [column[:4] for column in episodes]


@cache
def results(env, seed):
    horizon, steps = (1, 7, 16)[seed], []
    with SerialSampler(env, 3, horizon, seed=seed) as sampler:
        training, agent = in_training(sampler), ActorCriticAgent(sampler.spec, seed=0)
    cases = [Case(10 * seed + i, {"pay": i} if i % 2 else None) for i in range(6)]
    policies = {"agent": agent, "random": "random"}
    return {
        "spec": sampler.spec,
        "training": training,
        "evaluate": evaluate(agent, env, cases, on_step=lambda _, step: steps.append(plain(step))),
        "on_step": steps,
        "compare": repr(compare(policies, env, cases, info_keys=["time"])),
        "record": [leaf.tolist() for leaf in leaves(record("random", env, 6, seed=seed).steps)],
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_a_vector_env_agrees_with_its_single_env(kind, seed):
    if "VecEnv" in kind:
        pytest.importorskip("stable_baselines3")
    expected, found = results(Wanderer, seed), results(KINDS[kind], seed)
    assert {step["info"]["time"] for step in expected["on_step"]} == {2, 0.25}
    for name in expected:
        assert found[name] == expected[name], name


@pytest.mark.parametrize("kind", ["next step", "same step"])
def test_it_does_so_in_every_mode(make_sampler, kind):
    assert in_training(make_sampler(KINDS[kind], 5, 7)) == in_training(SerialSampler(Wanderer, 5, 16, seed=0))
