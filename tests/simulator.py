"""A vector env in torch with the habits of robot simulators."""

import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Simulator(VectorEnv):
    """It takes only tensors on its device, resets in the same step, and writes over what it has returned.

    It shows its episode's age, and pays its action. Env i's episodes last `shortest + i` steps, and those
    of the odd envs are truncated. Only with a `final_key` does it give final observations.
    """

    def __init__(self, num_envs=1, device="cpu", final_key=None, shortest=1, truncates=False):
        self.num_envs, self.final_key = num_envs, final_key
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = Dict(policy=Box(0, 1e6, (1,)), critic=Box(0, 1e6, (1,)))
        self.single_action_space = Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        envs = torch.arange(num_envs, device=device)
        self.lengths, self.truncates = shortest + envs, (envs % 2 == 1) | truncates
        self.age = torch.zeros(num_envs, 1, device=device)
        self.observation = {"policy": self.age, "critic": self.lengths[:, None].float()}

    def reset(self, *, seed=None, options=None):
        assert not self.closed
        self.age.zero_()
        return self.observation, {}

    def step(self, actions):
        assert (actions.device, actions.dtype, actions.shape) == (
            self.age.device,
            torch.float32,
            self.age.shape,
        )
        self.age += 1
        ended = self.age[:, 0] >= self.lengths
        info = {"age": self.age[:, 0].long(), "success": self.truncates}
        if self.final_key:
            info[self.final_key] = {key: part.clone() for key, part in self.observation.items()}
        self.age *= ~ended[:, None]
        return self.observation, actions[:, 0], ended & ~self.truncates, ended & self.truncates, info
