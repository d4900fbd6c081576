"""Trains by self-play, and measures the policies against fixed opponents and against a peer.

Runs that `--out` holds already are kept. The task simple_spread is timed, so run nothing beside it.
"""

import json
import time
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import rlkit
from game_players import ConnectFourMcts, perfect_tic_tac_toe
from suite import FIRST_EPISODE, SEEDS

SPREAD, SPREAD_STEPS = "mpe2.simple_spread_v4:parallel_env", 500_000
ONE_CORE = {"agent": {"threads": 1}}
Task = Literal["tic_tac_toe", "connect_four", "device", "simple_spread"]


def trained(folder: Path, seed: int, **settings: object) -> rlkit.Policy:
    if not (summary := (folder := folder.with_name(f"{folder.name}-{seed}")) / "summary.json").exists():
        rlkit.train("ppo", folder, seed=seed, quiet=True, **settings)
    stats = json.loads(summary.read_text())
    print(f"{folder.name}: {stats['steps']:,} steps in {stats['seconds']:.0f} s")
    return rlkit.load_policy(folder)


def report(policy: rlkit.Policy, env: str, opponent: object, games: int, **options: object) -> None:
    for i, seat in enumerate(policy.spec.game.seats):
        seed = FIRST_EPISODE + i * games
        results = rlkit.evaluate(
            policy, env, games, opponent=opponent, seats=[seat], seed=seed, **options
        ).results
        print(f"  as {seat}: {', '.join(f'{name} {rate:.1%}' for name, rate in results.items())}", flush=True)


def tic_tac_toe(out: Path) -> None:
    env = "pettingzoo.classic.tictactoe_v3:env"
    for seed in SEEDS:
        report(
            trained(out / "tic-tac-toe", seed, env=env, steps=1_000_000, **ONE_CORE),
            env,
            perfect_tic_tac_toe,
            1000,
        )


def connect_four(out: Path) -> None:
    env = "pettingzoo.classic.connect_four_v3:env"
    for seed in SEEDS:
        report(trained(out / "connect-four", seed, env=env, steps=1_500_000, **ONE_CORE), env, "random", 1000)


def device(out: Path) -> None:
    policy = trained(out / "device", SEEDS[0], preset="connect-four", **ONE_CORE)
    report(policy, "rlkit_envs:TensorConnectFour-v0", ConnectFourMcts, 500, env_args={"players": 2})


def peer_on_spread(seed: int) -> tuple[float, object]:
    """Stable-Baselines3's default PPO, on 8 games in 2 processes as in PettingZoo's tutorials."""
    import supersuit
    from mpe2 import simple_spread_v4
    from stable_baselines3 import PPO
    from stable_baselines3.common.utils import set_random_seed

    started = time.perf_counter()
    set_random_seed(seed)  # SuperSuit's vector env has no method seed, which PPO(seed=) calls
    games = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    envs = supersuit.concat_vec_envs_v1(games, 8, num_cpus=2, base_class="stable_baselines3")
    model = PPO("MlpPolicy", envs, n_steps=256, device="cpu").learn(SPREAD_STEPS)
    envs.close()
    return time.perf_counter() - started, lambda observation: model.predict(observation, deterministic=True)[
        0
    ]


def simple_spread(out: Path) -> None:
    def ours(seed: int) -> tuple[float, object]:
        started = time.perf_counter()
        run = rlkit.train("ppo", env=SPREAD, steps=SPREAD_STEPS, mode="cpu", seed=seed, quiet=True)
        return time.perf_counter() - started, rlkit.load_policy(run)

    results = {"rlkit": [], "Stable-Baselines3": []}
    for seed in SEEDS:
        for name, train in zip(results, (ours, peer_on_spread), strict=True):
            seconds, policy = train(seed)
            score = rlkit.evaluate(policy, SPREAD, 200, opponent="self", seed=FIRST_EPISODE).return_mean
            results[name].append((seconds, score))
            print(f"{name}, seed {seed}: {score:.2f} an agent, after {seconds:.1f} s", flush=True)
    for name, runs in results.items():
        print("{}: {:.1f} s, {:.2f}".format(name, *np.mean(runs, 0)))


def main(tasks: tuple[Task, ...] = Task.__args__, out: Path = Path("runs/games")) -> None:
    for task in tasks:
        globals()[task](out)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
