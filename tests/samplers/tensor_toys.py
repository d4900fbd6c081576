"""Small vector envs in torch, whose every value can be worked out by hand."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit_envs import TensorEnv


class Simulator(VectorEnv):
    """It resets in the same step, and writes over its own tensors. The observation is [episode, step].

    Env i's episodes take `lengths[i]` steps, and every third is terminated. Step k of each pays k.
    """

    def __init__(self, num_envs, device, lengths=(1, 2, 3, 7), final=None, change=None):
        self.num_envs, self.device, self.final, self.change = num_envs, device, final, change
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = Box(0, np.inf, (2,)), Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.lengths = torch.tensor(np.resize(lengths, num_envs)).to(device)
        self.calls = 0

    def reset(self, *, seed=None, options=None):
        self.now = torch.zeros(self.num_envs, 2, device=self.device)
        return self.now, {"action_mask": self.mask_of(self.now)}

    def mask_of(self, observation):
        return torch.arange(3, device=self.device) != observation[:, 1:] % 3

    def step(self, action):
        assert action.device == self.now.device
        self.calls += 1
        self.now[:, 1] += 1
        last, ended = self.now.clone(), self.now[:, 1] == self.lengths
        terminated = ended & (last[:, 0] % 3 == 2)
        self.now[:, 0] += ended
        self.now[:, 1] *= ~ended
        info = {"action_mask": self.mask_of(self.now), "success": terminated}
        if self.final:
            info |= {
                self.final: last,
                "final_info": {"action_mask": self.mask_of(last), "steps": last[:, 1].long()},
            }
        result = [self.now, last[:, 1], terminated, ended, info]
        if self.change:
            self.change(self.calls, result)
        return tuple(result)


class Corridor(TensorEnv):
    """Five cells, of which the last pays 1. Its action has a direction and an effort, and the wind blows."""

    def __init__(self, num_envs=1, device="cpu"):
        observations = Dict({"cell": Discrete(5), "wind": Box(0, 1, (1,))})
        super().__init__(
            num_envs, device, observations, Dict({"effort": Box(-1, 1, (1,)), "go": Discrete(2)}), 1
        )

    def start(self, noise):
        cell = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return (
            {"cell": cell, "steps": cell, "over": cell > 0},
            {"cell": cell, "wind": noise},
            self._info(cell),
        )

    def transition(self, state, action, noise):
        goes_on = (~state["over"]).long()
        cell, steps = (state["cell"] + 2 * action["go"] - 1) * goes_on, (state["steps"] + 1) * goes_on
        terminated, truncated = cell == 4, steps == 9
        reward = (terminated.float() - 0.01 * action["effort"][:, 0].abs()) * goes_on
        state = {"cell": cell, "steps": steps, "over": terminated | truncated}
        return state, {"cell": cell, "wind": noise}, reward, terminated, truncated, self._info(cell)

    def _info(self, cell):
        return {"action_mask": torch.stack([cell > 0, cell < 4], 1), "success": cell == 4, "time": 1.0 + cell}
