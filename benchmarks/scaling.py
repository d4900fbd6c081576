"""How sampling scales with workers, and time and memory with envs and steps. Run it on an idle machine."""

import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

from rlkit import PPO, ActorCriticAgent, DeviceSampler, Runner
from rlkit.samplers import SAMPLERS
from timing import SETTLING_BATCHES
from works import EPOCHS, LOCAL_MODES, PASSES, Burn


def sampling_rate(mode: str, **options: int) -> float:
    with SAMPLERS[mode](Burn, 8, 128, seed=0, **options) as sampler:
        agent = ActorCriticAgent(sampler.spec, seed=0)
        PPO(agent, compile=True)  # so that acting is captured, as in a long run
        sampler.collect(agent)
        steps, started = sampler.steps, time.perf_counter()
        for _ in range(3):
            sampler.collect(agent)
        return (sampler.steps - steps) / (time.perf_counter() - started)


def memory_mib() -> float:
    """Of this process and its workers, with shared pages counted once."""
    process = psutil.Process()
    return (
        sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True))) / 2**20
    )


def train(mode: str, n_envs: int, stages: list[int]) -> list[tuple[float, float]]:
    """Microseconds a step in each stage, and the MiB at its end."""
    with (
        SAMPLERS[mode]("CartPole-v1", n_envs, 128, seed=0) as sampler,
        tempfile.TemporaryDirectory() as folder,
    ):
        agent = ActorCriticAgent(sampler.spec, seed=0)
        runner = Runner(sampler, agent, PPO(agent, compile=True, **PASSES), folder, quiet=True)
        before, results = runner.train(iterations=SETTLING_BATCHES), []
        for steps in stages:
            after = runner.train(steps)
            seconds_a_step = (after["seconds"] - before["seconds"]) / (after["steps"] - before["steps"])
            results.append((1e6 * seconds_a_step, memory_mib()))
            before = after
        return results


def device_micros(n_envs: int) -> float:
    """Microseconds a step in device mode on the CPU, over a million steps, with minibatches of 4,096."""
    with (
        DeviceSampler("rlkit_envs:TensorCartPole-v0", n_envs, 32, seed=0) as sampler,
        tempfile.TemporaryDirectory() as folder,
    ):
        agent = ActorCriticAgent(sampler.spec, seed=0)
        runner = Runner(
            sampler, agent, PPO(agent, compile=True, epochs=EPOCHS, minibatch_size=4096), folder, quiet=True
        )
        before = runner.train(iterations=SETTLING_BATCHES)
        after = runner.train(before["steps"] + 10**6)
        return 1e6 * (after["seconds"] - before["seconds"]) / (after["steps"] - before["steps"])


def in_fresh_processes(count: int, *arguments: object) -> list[list[tuple[float, float]]]:
    with ProcessPoolExecutor(count, get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(train, *arguments) for _ in range(count)]]


def main() -> None:
    rates = [(sampling_rate("serial"), sampling_rate("cpu", workers=2)) for _ in range(3)]
    ratios = sorted(parallel / serial for serial, parallel in rates)
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"An env of 1 ms a step, 2 workers over serial: {statistics.median(ratios):.2f} ({spread})\n")

    print("| Mode | 8 envs, 100k steps | on to 1M steps | 80 envs, 100k steps |\n|---|---|---|---|")
    for mode in LOCAL_MODES:
        results = (
            in_fresh_processes(1, mode, 8, [10**5, 10**6])[0] + in_fresh_processes(1, mode, 80, [10**5])[0]
        )
        print(
            f"| {mode} |",
            " | ".join(f"{micros:.1f} µs, {mib:.0f} MiB" for micros, mib in results),
            "|",
            flush=True,
        )

    sizes = (f"{device_micros(n_envs):.2f} µs on {n_envs:,} envs" for n_envs in (1024, 4096, 16_384))
    print(f"\nA step in device mode: {', '.join(sizes)}.")

    alone, together = (in_fresh_processes(count, "serial", 8, [10**6]) for count in (1, 2))
    print(f"\nA serial run: {alone[0][0][0]:.1f} µs a step alone, {together[0][0][0]:.1f} beside another.")


if __name__ == "__main__":
    main()
