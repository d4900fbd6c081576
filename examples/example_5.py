"""The same training in four modes, on a vectorised game with masks. Only the sampler's class changes."""

import sys

from rlkit import PPO, ActorCriticAgent, AsyncSampler, CpuSampler, GpuSampler, Runner, SerialSampler, evaluate

# One object steps many games of Connect Four at once: see envs/rlkit_envs/connect_four.py.
ENV = "rlkit_envs:ConnectFour-v0"


def main() -> None:
    for sampler_class in (SerialSampler, CpuSampler, GpuSampler, AsyncSampler):
        with sampler_class(ENV, n_envs=256, horizon=16, seed=0) as sampler:
            # This env is cheap, so a plain network and few epochs learn most in a given time.
            agent = ActorCriticAgent(sampler.spec, grid_cnn=False, device="auto", seed=0)
            algo = PPO(agent, lr=2e-3, epochs=4, minibatch_size=1024)
            summary = Runner(sampler, agent, algo, quiet=True).train(steps=200_000)

        score = evaluate(agent, ENV, episodes=200).return_mean
        parts = ("env", "inference", "learning", "waiting")
        times = ", ".join(f"{part} {summary[f'{part}_seconds']:.1f} s" for part in parts)
        print(f"{sampler.mode:<6} {summary['steps_per_second']:>7,.0f} steps/s ({times}), score {score:+.2f}")
        if score < 0.3:  # random play scores about -0.8
            sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
