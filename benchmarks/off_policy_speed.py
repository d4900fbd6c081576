"""DQN's, TD3's and SAC's steps a second beside a peer's. Run it on an idle machine.

Both have the same networks, minibatch, replay ratio and steps between updates, on one env. Each has a fresh
process, and they take turns. Stable-Baselines3 gets the faster of one thread and all. SBX may use every core.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import tyro

from timing import Clock, Method, Trainer, fastest, print_comparisons
from trainers import FOREVER, keep_jax_on_the_cpu, mode_options, thread_counts, train_rlkit, train_sb3

LEARNING_STARTS, LR = 768, 1e-3


class Work(NamedTuple):
    algorithm: str
    env: str
    hidden: list[int]
    minibatch: int
    horizon: int
    updates: int
    """Gradient steps after each `horizon` steps."""
    target: float = math.inf
    """DQN has none, since the two libraries explore and move their target networks differently."""
    peer: str = "sb3"


SAC = Work("SAC", "Pendulum-v1", [256, 256], 256, 16, 16, target=-600)
WORKS = {
    "dqn": Work("DQN", "CartPole-v1", [64, 64], 32, 16, 4),
    "dqn-wide": Work("DQN", "CartPole-v1", [256, 256], 64, 256, 128),
    "td3": SAC._replace(algorithm="TD3"),
    "sac": SAC,
    "sac-sbx": SAC._replace(peer="sbx"),
}


def run_rlkit(work: Work, mode: str, clock: Clock, seed: int) -> None:
    import rlkit

    kind, (sampler_kind, options, network) = getattr(rlkit, work.algorithm), mode_options(mode)
    settings = {"lr": LR, "minibatch_size": work.minibatch, "learning_starts": LEARNING_STARTS}
    settings |= {"double": False, "n_step": 1} if kind is rlkit.DQN else {}
    with sampler_kind(work.env, 1, work.horizon, seed=seed, **options) as sampler:
        agent = kind.Agent(sampler.spec, hidden=work.hidden, seed=seed, **network)
        algo = kind(agent, replay_ratio=work.minibatch * work.updates / work.horizon, **settings)
        train_rlkit(clock, sampler, algo)
    assert abs(algo.updates - (algo.steps - LEARNING_STARTS) * work.updates / work.horizon) <= work.updates


def run_peer(work: Work, threads: int, clock: Clock, seed: int) -> None:
    import torch
    from stable_baselines3.common.noise import NormalActionNoise

    if work.peer == "sbx":
        keep_jax_on_the_cpu()
        import sbx as library
    else:
        import stable_baselines3 as library

    torch.set_num_threads(threads)
    own = {
        "DQN": {"exploration_fraction": LEARNING_STARTS / FOREVER},
        "TD3": {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))},
    }
    train_sb3(
        clock,
        getattr(library, work.algorithm),
        "MlpPolicy",
        work.env,
        learning_rate=LR,
        learning_starts=LEARNING_STARTS,
        batch_size=work.minibatch,
        train_freq=work.horizon,
        gradient_steps=work.updates,
        policy_kwargs={"net_arch": work.hidden},
        seed=seed,
        **own.get(work.algorithm, {}),
    )


def peer_settings(work: Work) -> dict[str, Trainer]:
    if work.peer == "sbx":
        return {"SBX": partial(run_peer, work, 1)}  # torch only carries its minibatches
    return {f"SB3, threads={threads}": partial(run_peer, work, threads) for threads in thread_counts()}


def main(
    works: tuple[tyro.extras.literal_type_from_choices(WORKS), ...] = tuple(WORKS),
    modes: tuple[str, ...] = ("serial",),
    method: tyro.conf.OmitArgPrefixes[Method] = Method(),  # noqa: B008
) -> None:
    """Print a Markdown table of medians.

    Args:
        modes: rlkit's, such as async or "serial threads=2".
    """

    def comparison(name: str) -> tuple[str, float, dict[str, Trainer]]:
        work = WORKS[name]
        own = {f"rlkit {mode}": partial(run_rlkit, work, mode) for mode in modes}
        return name, work.target, fastest(peer_settings(work), method) | own

    print_comparisons(map(comparison, works), method)


if __name__ == "__main__":
    tyro.cli(main)
