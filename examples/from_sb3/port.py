"""original.py, ported from MaskablePPO to rlkit."""

import numpy as np
from dispatch import Dispatch
from torch import nn

import rlkit

STEPS = 100_000


class JobEncoder(nn.Module):
    def __init__(self, spec, width=16):
        super().__init__()
        n_features = spec.observation_space.shape[1]
        self.layers = nn.Sequential(nn.Linear(n_features, width), nn.GELU(), nn.Flatten())

    def forward(self, observations):
        return self.layers(observations)


def tighten(runner, batch, row):
    """Logs the share of late jobs, and tightens the deadlines as training goes on."""
    runner.sampler.set_attr("slack", max(20.0, 30 - 20 * row["steps"] / STEPS))
    return {"late_share": batch.info["late"][batch.valid].mean()}


def main():
    sampler = rlkit.SerialSampler(Dispatch, n_envs=8, horizon=128, step_info_keys=["late"], seed=0)
    agent = rlkit.ActorCriticAgent(
        sampler.spec, encoder=JobEncoder, hidden=[64], value_hidden=[128, 128], activation=nn.ReLU, seed=0
    )
    lr = rlkit.Linear(2.1e-3, 1e-4, STEPS)
    algo = rlkit.PPO(agent, minibatch_size=256, epochs=4, gamma=1.0, entropy_coef=0, lr=lr)
    runner = rlkit.Runner(
        sampler,
        agent,
        algo,
        callbacks=[tighten],
        eval_env_args={"slack": 20.0},
        eval_every_steps=20_000,
        eval_episodes=200,
    )
    runner.train(STEPS)

    best = rlkit.load_policy(runner.run_dir / "best", encoder=JobEncoder)
    envs = [Dispatch(20.0) for _ in range(1000)]
    observations = np.stack([env.reset(seed=i)[0] for i, env in enumerate(envs)])
    masks = np.stack([env.action_masks() for env in envs])
    actions = best.act_batch(observations, mask=masks)
    print("The first job in each of 1,000 shops:", actions[:10], "...")


if __name__ == "__main__":
    main()
