"""Steps a second in each mode on one device, on Pong and on gymnasium's vectorised CartPole."""

import tempfile
from functools import partial

import tyro

from rlkit import PPO, ActorCriticAgent, Runner
from rlkit.samplers import SAMPLERS
from works import LOCAL_MODES, WORKS, make_env


def rate(env, mode: str, n_envs: int, horizon: int, minibatch: int, seconds: float, **agent_options) -> float:
    options = {"inference": "server"} if mode == "async" else {}
    with (
        SAMPLERS[mode](env, n_envs, horizon, seed=0, vectorized=isinstance(env, str), **options) as sampler,
        tempfile.TemporaryDirectory() as folder,
    ):
        agent = ActorCriticAgent(sampler.spec, seed=0, **agent_options)
        runner = Runner(sampler, agent, PPO(agent, minibatch_size=minibatch), folder, quiet=True)
        warm = runner.train(iterations=2)
        done = runner.train(max_seconds=seconds)
    return (done["steps"] - warm["steps"]) / (done["seconds"] - warm["seconds"])


def main(device: str = "cuda", seconds: float = 10, pong_envs: int = 64, cartpole_envs: int = 16_384) -> None:
    """Print a Markdown table. Each figure is from `seconds` of training, after two batches of warm-up."""
    works = {
        "Pong": (partial(make_env, WORKS["pong"]), pong_envs, 128, pong_envs * 32),
        "CartPole, vectorised": ("CartPole-v1", cartpole_envs, 32, cartpole_envs * 8),
    }
    print("| Work | Mode | Steps/s | with CUDA graphs and bfloat16 |\n|---|---|---|---|")
    for name, (env, *sizes) in works.items():
        for mode in LOCAL_MODES:
            rates = (
                rate(env, mode, *sizes, seconds, device=device, cuda_graphs=tuned, bfloat16=tuned)
                for tuned in (False, True)
            )
            print(f"| {name} | {mode} |", " | ".join(f"{value:,.0f}" for value in rates), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
