"""The env that original.py and port.py both train on, unchanged."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

N_JOBS = 8


class Dispatch(gymnasium.Env):
    """Choose the order of jobs on one machine. Each unit of time that a job is late costs 1.

    A job is legal once it has arrived, until it is done. A smaller `slack` makes the deadlines tighter.
    """

    def __init__(self, slack=30.0):
        self.slack = slack
        self.observation_space = Box(-np.inf, np.inf, (N_JOBS, 3))
        self.action_space = Discrete(N_JOBS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arrival, self.duration = self.np_random.uniform(1, 9, (2, N_JOBS))
        self.deadline = self.arrival + self.duration + self.np_random.uniform(0, self.slack, N_JOBS)
        self.waiting, self.now = np.ones(N_JOBS, bool), self.arrival.min()
        return self.observe(), {}

    def step(self, action):
        self.waiting[action] = False
        self.now += self.duration[action]
        lateness = max(0.0, self.now - self.deadline[action])
        if self.waiting.any():
            self.now = max(self.now, self.arrival[self.waiting].min())
        return self.observe(), -lateness, not self.waiting.any(), False, {"late": lateness > 0}

    def action_masks(self):
        return self.waiting & (self.arrival <= self.now)

    def observe(self):
        jobs = np.stack([np.ones(N_JOBS), self.duration / 10, (self.deadline - self.now) / 10], 1)
        return (jobs * self.waiting[:, None]).astype(np.float32)
