"""Small real envs, and helpers, that many tests share."""

import copy
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import torch
from gymnasium import spaces

from rlkit import PPO, ActorCriticAgent, SerialSampler, seeding
from rlkit.buffers import leaves

ROOT = Path(__file__).parent.parent
VECTOR = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict(
    {
        "pose": spaces.Box(-1, 1, (2, 2), np.float64),
        "a.b": spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Dict({"keys": spaces.MultiBinary(2)}))),
        "items": spaces.MultiDiscrete([2, 4], start=[5, 0]),
    }
)


class Sampled(gymnasium.Env):
    """Random observations from any space. It refuses an action outside its own."""

    def __init__(self, observation_space=VECTOR, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(spaces.Discrete(3) if action_space is None else action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        ending = self.np_random.random()
        return self.observation_space.sample(), self.np_random.normal(), ending < 0.1, ending > 0.9, {}


class Counter(gymnasium.Env):
    """Observes [episode, step], pays the step's number, and ends after `length` steps.

    `change(env, result)` may replace what a step returns.
    """

    def __init__(self, length=3, truncate=False, change=None):
        self.observation_space = spaces.Box(0, np.inf, (2,))
        self.action_space = spaces.Discrete(2)
        self.length, self.truncate, self.change = length, truncate, change
        self.episode = self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        end = self.t == self.length
        observation = np.array([self.episode, self.t], np.float32)
        result = [observation, self.t, end and not self.truncate, end and self.truncate, {}]
        return tuple((self.change and self.change(self, result)) or result)


def failing(env_index, at_step, fault, seed=0):
    """A factory of `Counter`s, of which the one in this column calls `fault(result)` at this step."""
    (chosen,) = seeding.derive_seeds(seed, seeding.Stream.ENV, env_index)

    def change(env, result):
        return fault(result) if env.np_random_seed == chosen and env.total == at_step else None

    return lambda: Counter(change=change)


class Masked(gymnasium.Env):
    """Random masks, given in one of the conventions. An illegal action raises."""

    def __init__(self, convention="info", action_space=None, form=None, length=5):
        self.convention, self.form, self.length = convention, form or (lambda mask: mask), length
        self.action_space = spaces.Discrete(5) if action_space is None else copy.deepcopy(action_space)
        space = self.action_space
        if isinstance(space, spaces.MultiBinary):
            self.sizes = np.full(space.shape, 2).ravel()
        else:
            self.sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
        self.keys = {
            "pettingzoo": ("observation", "action_mask"),
            "rllib": ("observations", "action_mask"),
            "tianshou": ("obs", "mask"),
        }.get(convention)
        self.observation_space = copy.deepcopy(VECTOR)
        if self.keys:
            mask_space = spaces.Box(
                0, 1, (self.sizes.sum(),), np.float32 if convention == "rllib" else np.int8
            )
            self.observation_space = spaces.Dict(
                dict(zip(self.keys, (self.observation_space, mask_space), strict=True))
            )
        if convention == "method":
            self.action_masks = lambda: self.form(self.mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look()

    def step(self, action):
        chosen = np.ravel(action - getattr(self.action_space, "start", 0))
        assert self.mask[np.cumsum(self.sizes) - self.sizes + chosen].all(), "illegal action"
        self.t += 1
        observation, info = self.look()
        return observation, float(chosen.sum()), self.t == self.length, False, info

    def look(self):
        parts = [self.np_random.permutation(n) < self.np_random.integers(1, n + 1) for n in self.sizes]
        self.mask = np.concatenate(parts)
        vector = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        if self.keys:
            mask = self.mask.astype(self.observation_space[self.keys[1]].dtype)
            return dict(zip(self.keys, (vector, mask), strict=True)), {}
        return vector, {
            "action_mask": self.form(self.mask.astype(np.int8))
        } if self.convention == "info" else {}


class Orders(gymnasium.Env):
    """Pick a unit, then a target that this unit may take, and a speed. An illegal action raises.

    The reward is highest for the last legal unit, its first legal target, and a speed of 3.
    """

    def __init__(self, change=lambda mask: mask):
        self.change, self.observation_space = change, copy.deepcopy(VECTOR)
        parts = {
            "unit": spaces.Discrete(3, start=1),
            "target": spaces.Discrete(4),
            "speed": spaces.Box(0, 4, (1,)),
        }
        self.action_space = spaces.Dict(parts)  # which sorts the keys, so that the unit comes last

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.targets[action["unit"] - 1, action["target"]], "illegal action"
        reward = action["unit"] - action["target"] - abs(action["speed"][0] - 3)
        (observation, info), ending = self.look(), self.np_random.random()
        return observation, reward, ending < 0.1, ending > 0.9, info

    def look(self):
        self.targets = self.np_random.random((3, 4)) < 0.3
        self.targets[self.np_random.integers(3), self.np_random.integers(4)] = True
        mask = {"unit": self.targets.any(1), "target": self.targets.copy()}
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {"action_mask": self.change(mask)}


class UsesGlobals(Sampled):
    """Draws from every generator but its own."""

    def __init__(self):
        super().__init__()
        self.offset = np.random.rand()

    def step(self, action):
        reward = (
            self.offset
            + random.random()
            + np.random.rand()
            + torch.rand(()).item()
            + self.action_space.sample()
        )
        return self.observation_space.sample(), reward, False, False, {}


class Remembers:
    """The best policy for Recall."""

    door = None

    def __call__(self, observation, mask):
        self.door = observation if self.door is None else self.door
        return self.door if mask[self.door] else mask.argmax()


class Jobs(gymnasium.Env):
    """Works through a queue of jobs, one an episode. The observation is [job, step, level].

    A step pays `level` and costs its number. The action `level % 3` is illegal.
    """

    observation_space, action_space = gymnasium.spaces.Box(0, 1e4, (3,)), gymnasium.spaces.Discrete(3)

    def __init__(self, level=1, length=5, crash_at=None):
        self.level, self.length, self.crash_at, self.job, self.first_level = level, length, crash_at, 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.job, self.steps = self.job + 1, 0
        self.first_level = self.first_level or self.level
        return self.observe(), {"load": np.zeros(2)}

    def step(self, action):
        assert self.action_masks()[action]
        self.steps += 1
        if self.steps == self.crash_at:
            raise OSError("the simulator has gone")
        ended, is_odd = self.steps == self.length, self.job % 2 == 1
        info = {"cost": self.steps, "load": np.array([self.job, self.steps]), "name": "a job"}
        info |= {"late": True} if self.steps == 2 else {}
        return self.observe(), self.level + self.np_random.random(), ended and is_odd, ended, info

    def observe(self):
        return np.array([self.job, self.steps, self.level], np.float32)

    def action_masks(self):
        return np.arange(3) != self.level % 3

    def raise_level(self, by=1):
        self.level += by
        return self.level

    def process(self):
        return os.getpid()

    def state_dict(self):
        return {"job": self.job}

    def load_state_dict(self, state):
        self.job = state["job"]


def parts(env, n_envs=4, horizon=16, agent=None, algo=None, **options):
    sampler = SerialSampler(env, n_envs, horizon, **{"seed": 0} | options)
    agent = ActorCriticAgent(sampler.spec, **{"seed": 0} | (agent or {}))
    return sampler, agent, PPO(agent, **algo or {})


def first_batch(env, *args, **options):
    sampler, agent, _ = parts(env, *args, **options)
    return sampler.collect(agent)


def arrays_of(batch):
    fields = batch.mask, *leaves(batch.action), batch.reward, batch.terminated, batch.truncated, batch.valid
    return [array.copy() for array in (*leaves(batch.observation), *fields) if array is not None]


def weights(agent):
    return torch.cat([tensor.flatten().double() for tensor in agent.state_dict().values()])


def wait_until(condition, seconds, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return holds


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def script(folder, source):
    """The command that runs `source` as a user's script. It can import this package."""
    path = folder / "script.py"
    path.write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{textwrap.dedent(source)}")
    return [sys.executable, str(path)]


def run(command, folder, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False, **options
    )
