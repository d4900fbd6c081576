"""Your own masked env and your own model: scheduling a job shop.

The env is envs/rlkit_envs/job_shop.py. All that it does for masking is to have `action_masks()`.
"""

import sys

import torch
from torch import Tensor, nn

from rlkit import PPO, ActorCriticAgent, CpuSampler, EnvSpec, Runner, evaluate, load_policy
from rlkit_envs import JobShopEnv


class JobScorer(nn.Module):
    """Scores every job with the same weights, so that what is learned of one job holds for all."""

    def __init__(self, spec: EnvSpec, width: int = 32) -> None:
        super().__init__()
        n_features = spec.observation_space.shape[1]
        self.embed = nn.Sequential(nn.Linear(n_features, width), nn.ReLU())
        self.score = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))
        self.value = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """From [N, jobs, features] to logits [N, jobs] and values [N]. The agent applies the mask."""
        jobs = self.embed(observation)
        shop = jobs.mean(1, keepdim=True)
        logits = self.score(torch.cat([jobs, shop.expand_as(jobs)], 2))
        return logits.squeeze(2), self.value(shop).flatten()


def main() -> None:
    with CpuSampler(lambda: JobShopEnv(n_jobs=6, n_machines=6), n_envs=16, horizon=72, seed=0) as sampler:
        agent = ActorCriticAgent(sampler.spec, model=JobScorer, seed=0)
        before = -evaluate(agent, JobShopEnv, episodes=200, stochastic=True).return_mean
        runner = Runner(sampler, agent, PPO(agent, lr=3e-3, gamma=1.0))
        runner.train(steps=100_000)

    # A checkpoint holds no code, so loading it takes the model's class.
    policy = load_policy(runner.run_dir, model=JobScorer)
    after = -evaluate(policy, JobShopEnv, episodes=200).return_mean
    print(f"Mean makespan on 200 unseen shops: {before:.1f} before training, {after:.1f} after.")
    if after > 0.95 * before:
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
