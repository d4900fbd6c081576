"""The workloads that the benchmarks share."""

import time
from dataclasses import dataclass

import gymnasium

EPOCHS, HORIZON, LR, ENTROPY = 4, 128, 3e-4, 0.02
LOCAL_MODES = ("serial", "cpu", "gpu", "async")


@dataclass(frozen=True)
class Work:
    env: str
    n_envs: int
    minibatch: int
    steps: int
    target: float
    """A mean return over the latest training episodes, to show that these settings learn."""
    modes: tuple[str, ...] = LOCAL_MODES
    masked: bool = False
    pixels: bool = False


WORKS = {
    "cartpole": Work("CartPole-v1", 8, 256, 100_000, target=195),
    "taxi": Work("Taxi-v4", 8, 256, 100_000, target=0, masked=True),
    "lunar": Work(
        "LunarLander-v3", 16, 512, 60_000, target=-100, modes=("serial", "cpu", "async", "async workers=2")
    ),
    "pong": Work("ale_py:ALE/Pong-v5", 8, 256, 5_000, target=0, modes=("cpu", "cpu bfloat16"), pixels=True),
}


def make_env(work: Work) -> gymnasium.Env:
    """Both libraries get their envs from here."""
    if not work.pixels:
        return gymnasium.make(work.env, disable_env_checker=True)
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
