"""What gpu.py measures. It imports torch and rlkit late, so that the emulators' processes need neither."""

import cProfile
import pstats
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from timing import Clock, Report
from trainers import train_rlkit
from works import WORKS, make_env

WorkName = Literal["tensor-ppo", "tensor-dqn", "pong", "dqn", "sac", "cartpole"]
Variant = Literal["captured", "eager", "bfloat16"]
MODES = ("device", "emulators", "async", "gpu", "cpu", "serial")
PARTS = ("env", "inference", "learning", "waiting")
PONG = partial(make_env, WORKS["pong"])
TENSOR_CARTPOLE = "rlkit_envs:TensorCartPole-v0"


@dataclass(frozen=True)
class Sizes:
    tensor_envs: tuple[int, ...] = (1024, 4096, 16_384, 65_536)
    pong_envs: tuple[int, ...] = ()
    """Default: eight for each worker of async mode. Serial mode always has eight."""
    pong_horizon: int = 128
    cartpole_envs: int = 16_384
    workers: int | None = None
    """Default: each mode's own."""


@dataclass(frozen=True)
class Cell:
    title: str
    algorithm: str
    env: Any
    n_envs: int
    horizon: int
    settings: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    """For the sampler."""
    mode: str = "device"
    variant: str = ""


@dataclass(frozen=True)
class Result:
    rate: float | None = None
    """None for a cell that failed."""
    milliseconds: dict[str, float] = field(default_factory=dict)
    last_return: float | None = None
    start_up: float | None = None
    note: str = ""


def cells_of(
    works: Sequence[WorkName], modes: Sequence[str], variants: Sequence[Variant], sizes: Sizes
) -> list[Cell]:
    cells = []
    for work in works:
        for mode in (mode for mode in MODES if mode in modes):
            for cell in _cells_in(work, mode, sizes):
                workers = {"workers": sizes.workers} if mode not in ("serial", "device") else {}
                cell = replace(cell, mode=mode, options=cell.options | workers)
                cells += [cell] if mode == "emulators" else [replace(cell, variant=each) for each in variants]
    return cells


def _cells_in(work: WorkName, mode: str, sizes: Sizes) -> Iterator[Cell]:
    if work.startswith("tensor") != (mode == "device") or (mode == "emulators" and work != "pong"):
        return
    match work:
        case "tensor-ppo":
            for n in sizes.tensor_envs:
                yield Cell(
                    "PPO, TensorCartPole",
                    "ppo",
                    TENSOR_CARTPOLE,
                    n,
                    32,
                    {"epochs": 4, "minibatch_size": 4 * n},
                )
        case "tensor-dqn":
            for n in sizes.tensor_envs:
                replay = {"minibatch_size": 4 * n, "replay_ratio": 1, "replay_size": 4 * 32 * n}
                yield Cell("DQN, TensorCartPole", "dqn", TENSOR_CARTPOLE, n, 32, replay)
        case "pong":
            horizon, usual = sizes.pong_horizon, sizes.pong_envs or [8 * (sizes.workers or _async_workers())]
            for n in [8] if mode == "serial" else usual:
                yield Cell(
                    "PPO, Pong", "ppo", PONG, n, horizon, {"epochs": 4, "minibatch_size": n * horizon // 4}
                )
        case "dqn":
            replay = {"minibatch_size": 32, "replay_ratio": 8, "replay_size": 20_000, "learning_starts": 256}
            yield Cell("DQN, Pong", "dqn", PONG, 8, 16, replay)
        case "sac":
            yield Cell("SAC, Pendulum", "sac", "Pendulum-v1", 4, 4, {"learning_starts": 256})
        case "cartpole":
            n, options = sizes.cartpole_envs, {"vectorized": True}
            yield Cell(
                "PPO, vectorised CartPole",
                "ppo",
                "CartPole-v1",
                n,
                32,
                {"epochs": 4, "minibatch_size": 8 * n},
                options,
            )


def _async_workers() -> int:
    """One core is the learner's, and one the server's."""
    from rlkit.system.resources import usable_cores

    return max(1, usable_cores() - 2)


def measure(cell: Cell, device: str, seconds: float, profiler: str | None, out: Path | None) -> Result:
    if cell.mode == "emulators":
        return _emulators_alone(cell, seconds)
    rows, turns, started = [], [], time.perf_counter()
    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        profiling = stack.enter_context(ExitStack())

        def next_turn(report: Report | None) -> float | None:
            turns.append((len(rows), report, time.perf_counter() - started))
            if len(turns) == 2 and profiler:
                name = f"{cell.title} {cell.mode} {cell.n_envs} {cell.variant}.txt".replace(",", "")
                profiling.enter_context(_profiled(profiler, out / name.replace(" ", "-")))
                return 1
            profiling.close()
            return seconds if len(turns) == 1 else None

        workers = _train(cell, device, Clock(next_turn), SimpleNamespace(log=rows.append))
    # The clock starts a turn one batch late.
    (begun, _, start_up), (ended, report, _) = turns[:2]
    first, last = rows[begun], rows[ended - 1]
    columns = {"batch": "seconds"} | {part: f"{part}_seconds" for part in PARTS}
    split = {part: 1000 * (last[key] - first[key]) / (ended - 1 - begun) for part, key in columns.items()}
    notes = [f"{workers} workers"] * bool(workers) + sorted({str(each.message)[:300] for each in caught})
    return Result(report.rate, split, report.last_return, start_up, " ".join("; ".join(notes).split()))


def _train(cell: Cell, device: str, clock: Clock, logger: Any) -> int | None:
    """Gives the number of workers."""
    from rlkit.algos import ALGORITHMS
    from rlkit.samplers import SAMPLERS

    own = {"async": {"inference": "server"}, "device": {"device": device}}.get(cell.mode, {})
    kind = ALGORITHMS[cell.algorithm]
    with SAMPLERS[cell.mode](cell.env, cell.n_envs, cell.horizon, seed=0, **cell.options, **own) as sampler:
        agent = kind.Agent(sampler.spec, seed=0, device=device, bfloat16=cell.variant == "bfloat16")
        algo = kind(agent, compile=cell.variant != "eager", **cell.settings)
        train_rlkit(clock, sampler, algo, quiet=True, loggers=[logger])
        return sampler.workers


@contextmanager
def _profiled(profiler: str, path: Path) -> Iterator[None]:
    """Of the learner's process."""
    if profiler == "python":
        with cProfile.Profile() as profile:
            yield
        with path.open("w") as file:
            for order in ("tottime", "cumtime"):
                pstats.Stats(profile, stream=file).sort_stats(order).print_stats(40)
    else:
        import torch

        with torch.profiler.profile() as profile:
            yield
        orders = "self_device_time_total", "self_cpu_time_total"
        path.write_text("".join(profile.key_averages().table(order, row_limit=30) for order in orders))


def _emulators_alone(cell: Cell, seconds: float) -> Result:
    """Each worker runs freely, and waits for no other."""
    workers, context = min(cell.n_envs, cell.options["workers"] or _async_workers()), get_context("spawn")
    shares = [len(range(worker, cell.n_envs, workers)) for worker in range(workers)]
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        step = partial(_step_at_random, cell.env, seconds, manager.Barrier(workers))
        return Result(sum(pool.map(step, shares)), note=f"{workers} workers")


def _step_at_random(make: Any, seconds: float, barrier: Any, n_envs: int) -> float:
    envs, generator = [make() for _ in range(n_envs)], np.random.default_rng(0)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    barrier.wait()
    steps, started = 0, time.perf_counter()
    while (took := time.perf_counter() - started) < seconds:
        for env, action in zip(envs, generator.integers(envs[0].action_space.n, size=n_envs), strict=True):
            if any(env.step(action)[2:4]):
                env.reset()
        steps += n_envs
    return steps / took
