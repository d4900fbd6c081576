"""The workloads that the benchmarks share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

EPOCHS = 4
PASSES = {"epochs": EPOCHS, "minibatch_size": 256}
"""The work that PPO is timed on, whatever its defaults are."""
LOCAL_MODES = ("serial", "cpu", "gpu", "async")


class EightKeys(gymnasium.ObservationWrapper):
    """CartPole, with each of its four values under two keys of a Dict."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self._parts = {f"key_{i}": slice(i % 4, i % 4 + 1) for i in range(8)}
        self.observation_space = Dict({key: Box(-np.inf, np.inf, (1,)) for key in self._parts})

    def observation(self, observation):
        return {key: observation[part] for key, part in self._parts.items()}


class ManyActions(gymnasium.Env):
    """Chess's 4,672 moves. Each of 64 positions has 30 legal ones, of which one scores. A game has 32."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (128,)), Discrete(4672)
        generator = np.random.default_rng(0)
        self._positions = generator.standard_normal((64, 128), np.float32)
        legal = np.stack([generator.choice(4672, 30, replace=False) for _ in self._positions])
        self._best, self._masks = legal[:, 0], np.zeros((64, 4672), bool)
        np.put_along_axis(self._masks, legal, True, axis=1)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._game = self.np_random.integers(64, size=33).tolist()
        return self._positions[self._game[-1]], {"action_mask": self._masks[self._game[-1]]}

    def step(self, action):
        reward = float(action == self._best[self._game.pop()])
        at = self._game[-1]
        return self._positions[at], reward, len(self._game) == 1, False, {"action_mask": self._masks[at]}


@dataclass(frozen=True)
class Work:
    env: str | Callable[[], gymnasium.Env]
    target: float
    """A mean return over the latest training episodes, to show that these settings learn."""
    n_envs: int = 8
    horizon: int = 128
    minibatch: int = 256
    modes: tuple[str, ...] = ("serial",)
    peer: Literal["sb3", "rejax", "stock"] = "sb3"
    """stock is rlkit's own PPO, in serial mode."""
    algorithm: Literal["PPO", "A2C", "Decayed"] = "PPO"
    lr: float = 3e-4
    gamma: float = 0.99
    entropy: float = 0.02
    hidden: tuple[int, ...] = (64, 64)
    """Of the policy's network, and of the value's."""
    activation: Literal["tanh", "relu"] = "tanh"
    encoder: str | None = None
    """One of `user_encoders.ENCODERS`, which both networks share."""
    lstm: int = 0
    masked: bool = False
    pixels: bool = False
    vectorized: bool = False
    tensor_env: str | None = None
    """The same env in torch, for device mode."""


CARTPOLE = Work("CartPole-v1", target=195)
JAX_RIVAL = Work("CartPole-v1", 475, peer="rejax", tensor_env="rlkit_envs:TensorCartPole-v0")
WORKS = {
    "cartpole": replace(CARTPOLE, modes=LOCAL_MODES),
    "taxi": Work("Taxi-v4", target=0, modes=LOCAL_MODES, masked=True),
    "encoder": replace(CARTPOLE, encoder="layer norm"),
    "loss-term": replace(CARTPOLE, algorithm="Decayed", peer="stock"),
    "lstm": replace(CARTPOLE, lstm=64),
    "dict": replace(CARTPOLE, env=EightKeys),
    "pendulum": Work("Pendulum-v1", target=-600, gamma=0.9, entropy=0),
    "a2c": replace(CARTPOLE, algorithm="A2C", n_envs=16, horizon=8, lr=1e-3),
    "wide": replace(CARTPOLE, hidden=(256, 256)),
    "many-actions": Work(ManyActions, target=4, masked=True),
    "rejax-small": replace(JAX_RIVAL, modes=("device", "device overlap", "async")),
    "rejax-large": replace(
        JAX_RIVAL, n_envs=1024, horizon=32, minibatch=4096, vectorized=True, modes=("device", "serial")
    ),
    # These two show whether the speed carries over, so do not tune rlkit on them.
    "acrobot": Work("Acrobot-v1", target=-200, n_envs=32, horizon=64, minibatch=512, encoder="residual"),
    "hopper": Work("Hopper-v5", target=200, hidden=(128, 128, 128), activation="relu", entropy=0),
    "lunar": Work(
        "LunarLander-v3", -100, n_envs=16, minibatch=512, modes=("serial", "cpu", "async", "async workers=2")
    ),
    "pong": Work("ale_py:ALE/Pong-v5", target=0, hidden=(), modes=("cpu", "cpu bfloat16"), pixels=True),
}


def make_env(work: Work) -> gymnasium.Env:
    """Both libraries get their envs from here."""
    if callable(work.env):
        return work.env()
    if not work.pixels:
        return gymnasium.make(work.env, disable_env_checker=True)
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each env prints a banner
    env = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(work.env, frameskip=1, disable_env_checker=True)
    )
    return gymnasium.wrappers.FrameStackObservation(env, 4)


class Burn(gymnasium.Wrapper):
    """CartPole, with a millisecond of this process's CPU time added to each step."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return super().step(action)
