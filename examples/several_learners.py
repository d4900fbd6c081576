"""Two learners that share each gradient step, each with envs of its own.

Run with no arguments, it starts itself as: torchrun --nproc-per-node 2 examples/several_learners.py
"""

import os
import subprocess
import sys

import rlkit


def main() -> None:
    rlkit.join_ranks()  # the only line that a single learner lacks
    sampler = rlkit.SerialSampler("CartPole-v1", n_envs=4, seed=0)  # each rank derives its own seeds
    agent = rlkit.ActorCriticAgent(sampler.spec, seed=0)
    rlkit.Runner(sampler, agent, rlkit.PPO(agent, minibatch_size=128)).train(steps=60_000)
    if os.environ["RANK"] == "0":
        print(f"Mean return: {rlkit.evaluate(agent, 'CartPole-v1', 20).return_mean:.1f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        # These keep the ranks' meeting on loopback, at any free port.
        options = "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
        torchrun = sys.executable, "-m", "torch.distributed.run"
        sys.exit(subprocess.call([*torchrun, "--nproc-per-node=2", *options, __file__]))
