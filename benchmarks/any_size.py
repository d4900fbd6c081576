"""Trains on small routing and scheduling problems, and measures the same weights on large ones.

Runs that `--out` holds already are kept.
"""

import json
import statistics
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse.csgraph import connected_components

import rlkit
from rlkit_envs import TravellingSalesmanEnv
from suite import FIRST_EPISODE, SEEDS

TOUR, SHOP = "rlkit_envs:TravellingSalesman-v0", "rlkit_envs:JobShop-v0"


def shortest_tour(distances: np.ndarray) -> float:
    """The exact length, from an integer program to which each subtour adds a constraint."""
    starts, ends = np.triu_indices(len(distances), 1)
    cities = np.arange(len(distances))[:, None]
    constraints = [LinearConstraint((cities == starts) | (cities == ends), 2, 2)]
    while True:
        costs, options = distances[starts, ends], {"mip_rel_gap": 0}
        solution = milp(costs, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options=options)
        used = np.zeros_like(distances)
        used[starts, ends] = solution.x.round()
        n_tours, tour_of = connected_components(used, directed=False)
        if n_tours == 1:
            return solution.fun
        for inside in tour_of == np.arange(n_tours)[:, None]:
            constraints.append(LinearConstraint(inside[starts] & inside[ends], ub=inside.sum() - 1))


def nearest_neighbour(observation, mask, env):
    return np.where(mask, env.unwrapped.distances[env.unwrapped.city], np.inf).argmin()


def most_work_remaining(observation, mask):
    return np.where(mask, observation[:, 3], -1).argmax()


def trained(preset: str, seed: int, out: Path) -> rlkit.Policy:
    if not (summary := (folder := out / f"{preset}-{seed}") / "summary.json").exists():
        rlkit.train("ppo", folder, preset=preset, seed=seed, agent={"threads": 1}, quiet=True)
    print(f"{preset}, seed {seed}: trained for {json.loads(summary.read_text())['seconds']:.0f} s")
    return rlkit.load_policy(folder)


def report(policy: rlkit.Policy, rule, env: str, episodes: int, **env_args: int) -> None:
    result = rlkit.compare(
        {"ours": policy, "rule": rule}, env, episodes, seed=FIRST_EPISODE, env_args=env_args
    )
    (ours, theirs), (gain,) = (
        (-each["return_mean"] for each in result["policies"].values()),
        result["differences"],
    )
    print(
        f"  {env_args}: {ours:.3f} against {theirs:.3f} for {rule.__name__}, {1 - ours / theirs:.1%} less "
        f"(paired 95% interval {gain['low']:.3f} to {gain['high']:.3f})"
    )


def tours(out: Path) -> None:
    policy, env, optima = trained("travelling-salesman", SEEDS[0], out), TravellingSalesmanEnv(20), []
    lengths = -np.array(rlkit.evaluate(policy, TOUR, 500, seed=FIRST_EPISODE).returns)
    for seed in range(FIRST_EPISODE, FIRST_EPISODE + len(lengths)):
        env.reset(seed=seed)
        optima.append(shortest_tour(env.distances))
    gap = statistics.mean(lengths / optima - 1)
    print(f"  20 cities: {lengths.mean():.3f} against {np.mean(optima):.3f} at best, a mean gap of {gap:.2%}")
    for n_cities, episodes in ((50, 500), (100, 100)):
        report(policy, nearest_neighbour, TOUR, episodes, n_cities=n_cities)


def job_shop(out: Path) -> None:
    for seed in SEEDS:
        policy = trained("job-shop", seed, out)
        for size in (6, 15):
            report(policy, most_work_remaining, SHOP, 200, n_jobs=size, n_machines=size)


def main(
    tasks: tuple[Literal["tours", "job_shop"], ...] = ("tours", "job_shop"), out: Path = Path("runs/any-size")
) -> None:
    for task in tasks:
        {"tours": tours, "job_shop": job_shop}[task](out)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
