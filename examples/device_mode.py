"""An env of your own in torch, in device mode: 1,024 copies on a GPU if there is one, else on the CPU.

Its step is a pure function, so rlkit captures it together with the policy.
"""

import sys

import torch
from gymnasium.spaces import Box
from torch import Tensor

import rlkit
from rlkit_envs import TensorEnv

STEPS_ALLOWED, NEAR = 40, 0.1


class Docking(TensorEnv):
    """Steer a puck with inertia to the origin. The observation is its position and its velocity."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        super().__init__(num_envs, device, Box(-10, 10, (4,)), Box(-1, 1, (2,)), noise_size=2)

    def start(self, noise: Tensor) -> tuple:
        puck = torch.cat([2 * noise - 1, torch.zeros_like(noise)], 1)
        steps = torch.zeros_like(noise[:, 0])
        return (puck, steps, steps > 0), puck, {}

    def transition(self, state: tuple, action: Tensor, noise: Tensor) -> tuple:
        puck, steps, was_over = state
        velocity = 0.9 * puck[:, 2:] + 0.02 * action
        moved = torch.cat([puck[:, :2] + velocity, velocity], 1)
        # An env whose episode ended at the last step starts a new one.
        puck = torch.where(was_over[:, None], self.start(noise)[1], moved)
        steps = (steps + 1) * ~was_over
        distance = puck[:, :2].square().sum(1).sqrt()
        docked, is_late = (distance < NEAR) & ~was_over, steps >= STEPS_ALLOWED
        reward = -distance * ~was_over
        return (puck, steps, docked | is_late), puck, reward, docked, is_late, {"success": docked}


def main() -> None:
    sampler = rlkit.DeviceSampler(Docking, n_envs=1024, horizon=32, device="auto", seed=0)
    agent = rlkit.ActorCriticAgent(sampler.spec, device=sampler.device, seed=0)
    algo = rlkit.PPO(agent, lr=1e-3, minibatch_size=4096)
    summary = rlkit.Runner(sampler, agent, algo, info_keys=["success"]).train(steps=1_000_000)

    print(f"{summary['success_mean']:.0%} of the latest episodes docked.")
    if summary["success_mean"] < 0.9:
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
