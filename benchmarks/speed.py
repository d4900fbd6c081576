"""PPO's steps a second beside Stable-Baselines3's, on the same work.

Every measurement has a fresh process, and the two libraries take turns. The peer gets the fastest
of its thread counts and vector env classes. rlkit keeps its default checks, normalisers and logging.
Run it on an idle machine.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import gymnasium
import tyro

from works import ENTROPY, EPOCHS, HORIZON, LR, WORKS, Work, make_env


class Clock:
    """Takes a reading after each batch. The first batch is warm-up, and counts as start-up."""

    def __init__(self, work: Work) -> None:
        self.work, self.started = work, time.perf_counter()
        self.readings: list[tuple[float, int, float]] = []

    def log(self, row: dict[str, float]) -> None:
        self.readings.append((time.perf_counter(), row["steps"], row["return_mean"]))

    def result(self) -> dict[str, float]:
        (first_time, first_steps, _), (last_time, last_steps, last_return) = (
            self.readings[0],
            self.readings[-1],
        )
        reached = (at - first_time for at, _, mean in self.readings[5:] if mean >= self.work.target)
        return {
            "steps_per_second": (last_steps - first_steps) / (last_time - first_time),
            "start_up": first_time - self.started,
            "to_target": next(reached, float("inf")),
            "return": last_return,
        }


def run_rlkit(work: Work, steps: int, seed: int, mode: str) -> dict[str, float]:
    clock = Clock(work)
    import rlkit

    kind = rlkit.samplers.SAMPLERS[mode.split()[0]]
    options = {"workers": 2} if "workers=2" in mode else {}
    with (
        kind(partial(make_env, work), work.n_envs, HORIZON, seed=seed, **options) as sampler,
        tempfile.TemporaryDirectory() as folder,
    ):
        agent = rlkit.ActorCriticAgent(sampler.spec, seed=seed, bfloat16="bfloat16" in mode)
        algo = rlkit.PPO(agent, lr=LR, epochs=EPOCHS, minibatch_size=work.minibatch, entropy_coef=ENTROPY)
        rlkit.Runner(sampler, agent, algo, folder, loggers=[clock]).train(steps)
    return clock.result()


class MaskMethod(gymnasium.Wrapper):
    """Hands MaskablePPO the mask that the env has already worked out."""

    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action):
        result = self.env.step(action)
        self.info = result[4]
        return result

    def action_masks(self):
        return self.info["action_mask"]


def make_peer_env(work: Work) -> gymnasium.Env:
    return MaskMethod(make_env(work)) if work.masked else make_env(work)


def run_peer(work: Work, steps: int, seed: int, threads: int, vec_env: str) -> dict[str, float]:
    clock = Clock(work)
    import sb3_contrib
    import stable_baselines3
    import torch
    from stable_baselines3.common import vec_env as vec_envs

    class Timed(sb3_contrib.MaskablePPO if work.masked else stable_baselines3.PPO):
        def train(self) -> None:
            super().train()
            returns = [episode["r"] for episode in self.ep_info_buffer] or [float("nan")]
            clock.log({"steps": self.num_timesteps, "return_mean": statistics.fmean(returns)})

    torch.set_num_threads(threads)
    envs = vec_envs.VecMonitor(getattr(vec_envs, vec_env)([partial(make_peer_env, work)] * work.n_envs))
    settings = {"n_steps": HORIZON, "batch_size": work.minibatch, "n_epochs": EPOCHS, "ent_coef": ENTROPY}
    Timed(
        "CnnPolicy" if work.pixels else "MlpPolicy",
        envs,
        learning_rate=LR,
        seed=seed,
        device="cpu",
        **settings,
    ).learn(steps)
    envs.close()
    return clock.result()


def in_a_fresh_process(library: str, name: str, **arguments: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", json.dumps([library, name, arguments])]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        sys.exit(child.stderr)
    return json.loads(child.stdout.splitlines()[-1])


def fastest_peer_setting(name: str) -> dict[str, object]:
    from rlkit.system.resources import usable_cores

    work = WORKS[name]
    settings = [
        {"threads": threads, "vec_env": vec_env}
        for vec_env in ("DummyVecEnv", "SubprocVecEnv")
        for threads in sorted({usable_cores()} if work.pixels else {1, usable_cores()})
    ]
    steps = max(work.steps // 10, 2 * HORIZON * work.n_envs)
    # Twice each, so that one slow moment of the machine does not leave the peer with a poor setting.
    trials = [(in_a_fresh_process("peer", name, steps=steps, seed=0, **each), each) for each in 2 * settings]
    return max(trials, key=lambda trial: trial[0]["steps_per_second"])[1]


def main(works: tuple[str, ...] = tuple(WORKS), modes: tuple[str, ...] = (), rounds: int = 3) -> None:
    """Print a Markdown table of medians over the rounds, each with its own seed."""
    print("| Env | Trainer | Steps/s | Ratio (each round) | Start-up, s | To target, s | Last return |")
    print("|---|---|---|---|---|---|---|")
    for name in works:
        work, setting = WORKS[name], fastest_peer_setting(name)
        algorithm = "MaskablePPO" if work.masked else "SB3 PPO"
        peer = f"{algorithm}, {setting['vec_env']}, threads={setting['threads']}"
        trainers = {peer: ("peer", setting)} | {
            f"rlkit {mode}": ("rlkit", {"mode": mode}) for mode in modes or work.modes
        }
        results = {label: [] for label in trainers}
        for seed in range(rounds):
            for label, (library, options) in trainers.items():
                results[label].append(
                    in_a_fresh_process(library, name, steps=work.steps, seed=seed, **options)
                )
        for label, runs in results.items():
            ratios = [
                a["steps_per_second"] / b["steps_per_second"]
                for a, b in zip(runs, results[peer], strict=True)
            ]
            each = ", ".join(f"{ratio:.1f}" for ratio in ratios)
            ratio = "" if label == peer else f"**{statistics.median(ratios):.1f}** ({each})"
            rate, start_up, to_target, last = (statistics.median(run[key] for run in runs) for key in runs[0])
            reached = "not reached" if to_target == float("inf") else f"{to_target:.1f}"
            cells = work.env, label, f"{rate:,.0f}", ratio, f"{start_up:.1f}", reached, f"{last:.1f}"
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        library, name, arguments = json.loads(sys.argv[2])
        print(json.dumps({"peer": run_peer, "rlkit": run_rlkit}[library](WORKS[name], **arguments)))
    else:
        tyro.cli(main)
