"""Steps a second in each mode on one device: eager, captured, and captured with bfloat16."""

from functools import partial
from typing import Any, Literal, NamedTuple

import tyro

from rlkit import DQN, PPO, SAC
from rlkit.samplers import SAMPLERS
from timing import Clock, print_header, print_row, rates
from trainers import train_rlkit
from works import LOCAL_MODES, WORKS, make_env

COLUMNS = {"`compile=False`": (False, False), "`compile=True`": (True, False), "with bfloat16": (True, True)}


class Work(NamedTuple):
    title: str
    kind: type
    env: Any
    n_envs: int
    horizon: int
    settings: dict[str, Any]
    vectorized: bool = False


def train(work: Work, mode: str, device: str, compile: bool, bfloat16: bool, clock: Clock, seed: int) -> None:
    options = {"vectorized": work.vectorized} | ({"inference": "server"} if mode == "async" else {})
    with SAMPLERS[mode](work.env, work.n_envs, work.horizon, seed=seed, **options) as sampler:
        agent = work.kind.Agent(sampler.spec, seed=seed, device=device, bfloat16=bfloat16)
        train_rlkit(clock, sampler, work.kind(agent, compile=compile, **work.settings), quiet=True)


def main(
    works: tuple[Literal["pong", "cartpole", "dqn", "sac"], ...] = ("pong", "cartpole", "dqn", "sac"),
    modes: tuple[str, ...] = LOCAL_MODES,
    device: str = "cuda",
    seconds: float = 5,
    pong_envs: int = 64,
    cartpole_envs: int = 16_384,
) -> None:
    """Print a Markdown table. Each figure is from `seconds` of training, after any graphs have been built."""
    pong = partial(make_env, WORKS["pong"])
    large_minibatch = {"minibatch_size": cartpole_envs * 8}
    atari_replay = {"minibatch_size": 32, "replay_ratio": 8, "replay_size": 50_000, "learning_starts": 256}
    known = {
        "pong": Work("PPO, Pong", PPO, pong, pong_envs, 128, {"minibatch_size": pong_envs * 32}),
        "cartpole": Work(
            "PPO, vectorised CartPole", PPO, "CartPole-v1", cartpole_envs, 32, large_minibatch, True
        ),
        "dqn": Work("DQN, Pong", DQN, pong, 8, 16, atari_replay),
        "sac": Work("SAC, Pendulum", SAC, "Pendulum-v1", 4, 4, {"learning_starts": 256}),
    }
    print_header("Work", "Mode", *COLUMNS)
    for work in (known[name] for name in works):
        for mode in modes:
            found = (
                rates(partial(train, work, mode, device, *each), 1, seconds) for each in COLUMNS.values()
            )
            print_row(work.title, mode, *(f"{rate:,.0f}" for (rate,) in found))


if __name__ == "__main__":
    tyro.cli(main)
